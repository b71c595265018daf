"""A study that was written for the release keeps its keys, its run ids and its commands."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from tests.release import internals
from tests.release.snapshots import RELEASE, check

EXAMPLES = ("consumer", "datacenter", "kv-cache", "kv-cache-cpu", "quickstart", "single-gpu")
STUDIES = sorted(file.stem for file in (RELEASE / "studies").glob("*.yaml"))
# What the studies that run on "this machine" are taken to find there.
LOCAL_GPU = {"quickstart": "cpu", "kv-cache-cpu": "cpu", "single-gpu": "pro2000"}
PROGRAMS = ("vllm", "llama-server", "lmcache", "nginx", "docker", "podman", "python3", "my-server")
COMMAND = re.compile(rf"(?:[A-Z_0-9]+=\S+ )*(?:{'|'.join(PROGRAMS)}) (?:serve|server|run|-)")


@pytest.fixture
def study(tmp_path):
    """Lay out one of the release's studies so that it needs no host and no hub.

    A remote host that declares its GPUs is not contacted before a run, and a model's name is read
    as a folder if there is one. Neither changes a run id or a command.
    """
    shutil.copytree(RELEASE / "studies", tmp_path, dirs_exist_ok=True)

    def lay_out(name):
        file = Path(f"{name}.yaml")
        document = yaml.safe_load(file.read_text("utf-8"))
        if "servers" not in document:
            for host in document.setdefault("hosts", {"local": {"gpu_count": 1}}).values():
                if "gpu" not in host:
                    host |= {"ssh": "local.invalid", "gpu": LOCAL_GPU.get(name, "h100")}
            file.write_text(yaml.safe_dump(document, sort_keys=False), "utf-8")
        for model in re.findall(r"(?:model:|name:|-) (\w[\w.-]*/[\w.-]+)$", file.read_text(), re.M):
            shutil.copytree(RELEASE / "models/dense", model, dirs_exist_ok=True)
        return file

    return lay_out


def trials(file):
    """A workload's path is absolute and part of the run id, so the study's folder is fixed."""
    text = json.dumps(internals.trials(file))
    return json.loads(text.replace(json.dumps(str(Path.cwd()))[1:-1], "/study"))


@pytest.mark.parametrize("name", STUDIES)
def test_run_ids(name, study):
    check(f"ids/{name}", sorted(map(internals.run_id, trials(study(name)))))


def test_defaults(study):
    """An id leaves out the settings that have their defaults, so it cannot show a changed one."""
    found = trials(study("defaults"))
    workloads = {f"workload {trial['workload']['kind']}": trial["workload"] for trial in found}
    roles = next(filter(None, (trial["deployment"]["roles"] for trial in found)))
    ramp = next(filter(None, (trial["load"]["ramp"] for trial in found)))
    check("defaults", found[0] | workloads | {"roles": roles, "ramp": ramp})


def without_registries(text):
    """An image is held by its name and tag, wherever it is pulled from."""
    return re.sub(r"\b\w+\.io/", "REGISTRY/", text)


def command_words(line):
    """The order of environment variables has no meaning."""
    words = shlex.split(line)
    start = next(index for index, word in enumerate(words) if word in PROGRAMS)
    return shlex.join([*sorted(words[:start]), *words[start:]])


def nginx_files(text):
    """Each NGINX configuration in a text, on one line and without its comments."""
    lines = (line.strip() for line in text.splitlines())
    directives = " ".join(line for line in lines if re.fullmatch(r"([a-z].*[;{])|\}", line))
    return [each.strip() for each in re.split(r"(?=daemon off;)", directives) if each]


@pytest.mark.parametrize("name", [name for name in STUDIES if name not in ("defaults", "loads")])
@pytest.mark.slow
def test_commands(name, study, cli):
    text = without_registries(cli(f"run {study(name)} --dry-run").out)
    lines = (line.strip() for line in text.splitlines())
    commands = {command_words(line) for line in lines if COMMAND.match(line)}
    check(f"commands/{name}", sorted(commands) + sorted(set(nginx_files(text))))


@pytest.mark.parametrize(("name", "deployment"), [("datacenter", 2), ("kv-cache", 4)])
def test_compose_files(name, deployment, study, cli):
    cli(f"serve {study(name)} --deployment {deployment} --port 9000 --compose out")
    text = without_registries(Path("out/compose.yaml").read_text("utf-8"))
    services = yaml.safe_load(text)["services"]
    found = {f"{service} {key}": v for service, keys in services.items() for key, v in keys.items()}
    nginx = nginx_files("".join(file.read_text() for file in Path("out").glob("nginx.conf")))
    check(f"compose/{name}", found | {"services": [*services], "nginx.conf": nginx})


@pytest.mark.parametrize("name", EXAMPLES)
def test_init_still_writes_each_example(name, cli):
    cli(f"init {name}")
    assert yaml.safe_load(Path("study.yaml").read_text("utf-8"))["deployments"]


def schema_facts(schema, root, path):
    """Yield (key path, fact, value). A list of values is an axis, so it has the path of its key."""
    if "$ref" in schema:
        _, section, name = schema["$ref"].split("/")
        yield from schema_facts(root[section][name], root, path)
    if kind := schema.get("properties", {}).get("kind", {}).get("const"):
        path = f"{path}({kind})"
    types = schema.get("type", [])
    values = [*schema.get("enum", []), *([schema["const"]] if "const" in schema else [])]
    for accepted in ([types] if isinstance(types, str) else types) + [f"={v}" for v in values]:
        yield path, accepted, True
    for bound in {"default", "minimum", "exclusiveMinimum", "maximum"} & schema.keys():
        yield path, bound, schema[bound]
    if "properties" in schema:
        yield path, "required", sorted(schema.get("required", []))
    children = [(path, each) for each in (*schema.get("anyOf", []), schema.get("items"))]
    children += [(f"{path}.*", schema.get("additionalProperties"))]
    for key, inner in schema.get("properties", {}).items():
        yield f"{path}.{key}", "key", True
        children.append((f"{path}.{key}", inner))
    for own, inner in children:
        # A deployment's own workload and load refer to the study's, which are listed once.
        if isinstance(inner, dict) and not ("$ref" in inner and own.count(".") > 1):
            yield from schema_facts(inner, root, own)


def test_study_keys(cli):
    cli("init")
    schema, found = json.loads(Path("study.schema.json").read_text("utf-8")), {}
    for path, fact, value in schema_facts(schema, schema, "study"):
        found.setdefault(path, {}).update({} if fact == "key" else {fact: value})
    check("study-keys", {path: dict(sorted(facts.items())) for path, facts in found.items()})
