"""No secret is stored or shown, whichever setting holds it and whoever quotes it."""

import html
import json
import shlex
import sys
from urllib.parse import quote

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import pertoken
from pertoken import redact
from pertoken.redact import HIDDEN, scrub, without_secrets
from pertoken.spec.workload import Random
from tests.results.builder import failure, store_run, trial

SECRET = "Zq7xW9kP2m"
SETTINGS = [
    {"api_key": SECRET},
    {"metadata": {"accessToken": SECRET}},
    {"credentials": {"user": SECRET}},
    {"REDIS_PASS": SECRET},
    *(
        {name: SECRET}
        for name in ("MYSQL_PWD", "PW", "HF_TOKEN_READ", "REDIS_PASS_1", "privateKey")
    ),
    *([flag, SECRET] for flag in ("--huggingface-token", "--s3-access-key", "--admin-key", "-hft")),
    {f"REDIS_PASS={SECRET}": ""},
    {"STORE": f"AccountName=a;AccountKey={SECRET}"},
    {"URL": f"http://{SECRET}{SECRET}@host", "also": f"?token={SECRET}"},
    [f"--kv-transfer-config.extra.token={SECRET}"],
    ["--header", f"X-Api-Key:{SECRET}"],
    ["--header", f"Authorization:Basic {SECRET}"],
    [json.dumps({"api_keys": ["the-first-key", SECRET], "port": 1})],
    {"REDISCLI_AUTH": SECRET},
    {"URL": f"redis://:{SECRET}@cache:6379/0"},
    {"HTTPS_PROXY": f"http://me:{SECRET}@proxy:3128"},
    {"STORE": f"me:{SECRET}@cache:6379"},
    {"URL": f"https://store/bucket?sv=1&sig={SECRET}&db=2"},
    {"OTEL_EXPORTER_OTLP_HEADERS": f"team=a,Authorization=Bearer {SECRET}"},
    {"HEADERS": f"x-api-key: {SECRET}"},
    {"args": f"--enforce-eager --api-key {SECRET} --seed 1"},
    {"command": f"HF_TOKEN=a vllm serve m --api-key 'the-first-key' {SECRET} \\\n --seed 1"},
    ["--api-key", "the-first-key", SECRET, "--seed", "1"],
    [f"--redis-pass={SECRET}"],
    ["--header", f"Authorization=Basic {SECRET}"],
    ["--env", f"HF_TOKEN={SECRET}"],
    [f"--env=HF_TOKEN={SECRET}"],
    ["--kv-transfer-config", json.dumps({"extra": {"password": SECRET, "port": 1}})],
]
# It logs what it was started with, and refuses each measured request by quoting all of it.
ECHO = """
import json, os, sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
print(sys.argv, dict(os.environ), flush=True)
class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        quoted = json.dumps([body.get("api_key"), self.path, self.headers.values()])
        print(quoted, flush=True)
        self.send_response(400 if body.get("max_tokens") == 9 else 200)
        self.end_headers()
        reply = {"choices": [{"text": quoted, "finish_reason": "length"}]}
        self.wfile.write((quoted if body.get("max_tokens") == 9 else "data: " + json.dumps(reply)).encode() + b"\\n\\n")
server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
server.serve_forever()
"""  # noqa: E501
ENV = {
    "REDIS_PASS": "LEAKED-pass'word",
    "STORE": "redis://me:LEAKED-in%2Fa-url@cache:6379",
    "HEADERS": "Authorization=Bearer LEAKED-bearer",
}
ARGS = ["--otlp-traces-endpoint", "http://me:LEAKED-in-args@127.0.0.1:1"]
WORKLOAD = {"input_tokens": 8, "output_tokens": 9, "extra_body": {"api_key": "LEAKED-in-a-body"}}


def leaks(folder, *printed):
    written = (file for file in folder.rglob("*") if file.is_file())
    found = [str(file) for file in written if b"LEAKED" in file.read_bytes()]
    return found + [line for text in printed for line in text.splitlines() if "LEAKED" in line]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_a_secret_is_hidden_in_its_setting_and_then_in_any_text(settings):
    hidden = without_secrets(settings)
    assert SECRET not in str(hidden)
    assert without_secrets(hidden) == hidden
    assert scrub(f"bad value <{SECRET}>") == f"bad value <{SECRET}>"
    redact.remember(settings)
    assert scrub(f"bad value <{SECRET}>") == f"bad value <{HIDDEN}>"


@pytest.mark.parametrize(
    "settings",
    [
        {"VLLM_ENABLE_FUSION_PASS": "1", "PWD": "/home/me", "SSH_AUTH_SOCK": "/run/agent"},
        {"MAX_NEW_TOKEN": "1024", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "SECRETS_DIR": "/run/any"},
        {"model": "sk-mistral-7b-instruct-awq", "routing_key": "tenant-one", "image_token": "<a>"},
        {"guided_json": {"properties": {"secret": {"type": "string"}}}},
        ["--tokenizer", "org/name", "--api-tokenizer", "org/name", "--ssl-keyfile", "/a/key.pem"],
        {"eos_token": "<|end|>", "prompt_cache_key": "tenant-one", "max_tokens": 1_000_000},
        {"ssh_key": "/home/me/key", "ssh": "me@example.org", "model": "org/secret-agent:Q4_K_M"},
        {"image": "vllm:v1@sha256:0123456789abcdef", "URL": "http://host:8000/a@b?db=1"},
        ["--reasoning-end-token", "</think>", "--max-num-batched-token=819200", "--api-key-file=a"],
        ["--speculative-config", '{"num_speculative_tokens": 3, "bytes_per_token": 123456}'],
    ],
    ids=str,
)
def test_other_settings_stay_so_that_their_trials_stay_apart(settings):
    assert without_secrets(settings) == settings


@pytest.mark.parametrize("piece", ["a;token=b", "key=", "a://b:", "sk-", "x=key=1 ", '"key":["a",'])
def test_a_setting_as_long_as_a_study_is_searched_to_its_end(piece):
    assert SECRET not in without_secrets(piece * (500_000 // len(piece)) + f"\npassword={SECRET}")


def test_settings_that_differ_only_in_a_secrets_name_get_a_note(lab):
    study = "hosts: {a: {gpu: h100, gpu_count: 1}}\ndeployments:\n"
    entries = (f"- {{model: tiny, engine: sim, env: {{SORT_KEY: {key}}}}}\n" for key in "ab")
    lab.write(study + "".join(entries))
    assert "study.yaml:4: trials that differ only" in lab.start("run", "--dry-run").communicate()[1]


def test_only_the_secret_of_a_setting_is_hidden():
    assert without_secrets("HF_TOKEN=a vllm serve m") == f"HF_TOKEN={HIDDEN} vllm serve m"
    assert without_secrets(["--hf-token", "a", "org/m"]) == ["--hf-token", HIDDEN, "org/m"]
    hidden = without_secrets(["http://me:p@ss/word@one/a?key=k&db=2", "--api-key", "k", "--n", "1"])
    assert hidden == [f"http://{HIDDEN}@one/a?key={HIDDEN}&db=2", "--api-key", HIDDEN, "--n", "1"]


@given(st.text(st.characters(codec="utf-8", min_codepoint=33), max_size=12))
def test_a_secret_is_scrubbed_however_it_is_quoted(middle):
    secret = f"Q7x{middle}Z9w"
    for quoted in (str, repr, json.dumps, html.escape, shlex.quote, lambda s: quote(s, safe="")):
        text = scrub(f"a {quoted(secret)} b", secret)
        assert "Q7x" not in text
        assert "Z9w" not in text


def test_a_password_that_is_also_a_stored_word_or_number_damages_no_run(tmp_path):
    redact.remember(
        {"A_KEY": "finished", "B_KEY": "completions", "C_KEY": "Widget", "PASS": "100000"}
    )
    [row] = pertoken.load_runs(store_run(tmp_path).path)
    assert (row.valid, row.completed, row.model) == (True, 120, "acme/Widget-8B")


def test_a_secret_that_the_first_release_stored_is_not_shown(tmp_path):
    of = trial(workload=Random(extra_body={"api_key": "a-new-key"}))
    requests = [failure(error=f"bad key {HIDDEN}")]
    folder = store_run(tmp_path / "runs", of, requests, commands={"a": f"serve {HIDDEN}"})
    for file in folder.path.iterdir():
        file.write_text(file.read_text().replace(HIDDEN, "LEAKED-long-ago"))
    for name in ("report.html", "report.md", "report.json"):
        pertoken.write_report(tmp_path / "out" / name, tmp_path / "runs")
    assert not leaks(tmp_path / "out")


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_a_study_stores_and_shows_no_secret(lab, workers):
    engine = {"command": [sys.executable, "-c", ECHO, "{port}"]}
    deployment = {"model": "tiny", "engine": engine, "replicas": 1, "env": ENV, "args": ARGS}
    study = {
        "hosts": {"box": {"env": {"OPENAI_API_KEY": "LEAKED-key", "DB": "pg://a:LEAKED-host@db"}}},
        "deployments": [deployment],
        "workload": WORKLOAD,
        "load": {"requests": 2, "warmup": 0, "workers": workers},
    }
    lab.write(yaml.safe_dump(study))
    dry_run = lab.start("run", "--dry-run").communicate()
    [row] = lab.run(status=1)
    assert not leaks(lab.results, *dry_run, lab.said, json.dumps(row))
    assert HIDDEN in lab.requests()[0]["error"]
    assert "REDIS_PASS" in next(lab.results.glob("*/logs/replica-1.log")).read_text()


def test_compose_and_containers_get_secrets_through_variables(lab):
    host = {"ssh": "box.invalid", "gpu": "h100", "gpu_count": 1, "runtime": "docker"}
    host["container_args"] = ["-e", "A_TOKEN=LEAKED-to-docker"]
    args = ["--api-key", "LEAKED-first", "LEAKED-second", *ARGS]
    deployment = {
        "model": str(lab.folder / "tiny"),
        "env": ENV | {"COPY": "LEAKED-to-docker"},
        "args": args,
    }
    lab.write(yaml.safe_dump({"hosts": {"box": host}, "deployments": [deployment]}))
    dry_run = lab.start("run", "--dry-run").communicate()
    served = lab.start("serve", "--compose", "out").communicate()
    assert not leaks(lab.folder / "out", *dry_run, *served)
    assert "only one of the keys after --api-key" in dry_run[1]
    assert "--env STORE " in dry_run[0]
    assert "PERTOKEN_SECRET_1, " in served[1]
    [service] = yaml.safe_load((lab.folder / "out/compose.yaml").read_text())["services"].values()
    assert service["environment"]["REDIS_PASS"] is None
    assert service["environment"]["STORE"].startswith("redis://${PERTOKEN_SECRET_")
    assert service["command"][-1].startswith("http://${PERTOKEN_SECRET_")


@pytest.mark.parametrize("tokens", [9, 3], ids=["in an error", "in a reply"])
@pytest.mark.slow
def test_bench_stores_and_shows_no_secret_that_a_server_quotes(lab, tokens):
    engine = {"command": [sys.executable, "-c", ECHO, "{port}"]}
    lab.write(yaml.safe_dump({"deployments": [{"model": "tiny", "engine": engine, "replicas": 1}]}))
    with lab.start("serve") as server:
        url = server.stdout.readline().strip()
        printed = lab.start(
            *["bench", "--base-url", f"{url}?code=LEAKED-query", "--model", "m", "-o", "out"],
            *["--endpoint", "/v1/completions?sas=LEAKED-endpoint"],
            *["--num-prompts", 2, "--input-len", 8, "--output-len", tokens],
            *["--header", "X-Tenant=LEAKED-tenant", "Authorization=Bearer LEAKED-bearer"],
            *["--extra-body", '{"api_key": "LEAKED-body"}', "--skip-tokenizer-init"],
            *["--metadata", "sent=Authorization=Bearer LEAKED-meta"],
            *["--save-result", "--save-detailed", "--result-filename", "out/saved.json"],
        ).communicate()
        server.terminate()
        server.communicate()
    assert not leaks(lab.folder / "out", *printed)
    assert HIDDEN in next(lab.folder.glob("out/*/requests.jsonl")).read_text()


@pytest.mark.parametrize(
    "words",
    [
        "bench --base-url htp://127.0.0.1:1/v1?code=LEAKED",
        "bench --base-url http://127.0.0.1:port/v1?a=LEAKED#LEAKED",
        "bench --base-url http//me:LEAKED@127.0.0.1:1",
        "bench --base-url http://127.0.0.1:1/v1&code=LEAKED",
        "run alias.yaml",
        "bench --api-key LEAKED-first LEAKED-second",
        'bench --extra-body {\\"api_key\\":\\"LEAKED-body\\"',
        "run study.yaml",
    ],
)
@pytest.mark.slow
def test_an_error_quotes_no_secret(pertoken, tmp_path, words):
    (tmp_path / "study.yaml").write_text("hosts: {a: {ssh: 'me:LEAKED!@a'}}\ndeployments: [a]")
    (tmp_path / "alias.yaml").write_text("hosts: {a: {env: {REDIS_PASS: *LEAKED}}}")
    done = pertoken(*shlex.split(words))
    assert (done.returncode, "LEAKED" in done.stdout + done.stderr) == (2, False)
