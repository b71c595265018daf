"""The check on real llama.cpp with real weights, and the real lm-evaluation-harness."""

import json

import pytest

from pertoken.errors import ServerError
from pertoken.quality import harness
from tests.lab import TEST_MODEL

TASK = """
task: sums
dataset_path: json
dataset_kwargs: {data_files: {test: sums.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: "{{a}} + {{b}} ="
doc_to_target: "{{a + b}}"
generation_kwargs: {until: ["\\n"], max_gen_toks: 4}
metric_list: [{metric: exact_match}]
"""


@pytest.mark.real("llama-server")
@pytest.mark.timeout(1200)
def test_a_damaged_variant_is_worse_and_loses_and_a_twin_is_the_same(lab):
    # Several threads wait for each other, and are slower than one while other tests run.
    model = f"model: {TEST_MODEL}, engine: llama.cpp, max_model_len: 256, args: --threads 1"
    lab.write(f"""
        deployments:
          - {{{model}, name: baseline}}
          - {{{model}, name: twin, env: {{TWIN: "1"}}}}
          - {{{model}, name: damaged, flags: {{rope-freq-base: 100}}}}
        workload: {{input_tokens: 126, output_tokens: 2}}
        load: {{concurrency: 1, requests: 1}}
        prices: {{cpu: 0.1}}
        quality: {{samples: 4}}
    """)
    rows = {row["name"]: row for row in lab.run(status=1)}
    assert [row["quality"] for row in map(rows.get, ("baseline", "twin", "damaged"))] == [
        *("baseline", "same", "worse")
    ]
    finding = rows["damaged"]["findings"][0]
    assert (finding["code"], rows["damaged"]["verdict"]) == ("quality-worse", None)
    assert "the baseline wrote" in finding["message"]
    assert "winner" in (rows["baseline"]["verdict"], rows["twin"]["verdict"])


@pytest.fixture
def task(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (folder := tmp_path / "my tasks").mkdir()
    rows = (json.dumps({"a": number, "b": 7}) for number in range(20))
    (folder / "sums.jsonl").write_text("\n".join(rows))
    (folder / "sums.yaml").write_text(TASK)
    return folder / "sums.yaml"


@pytest.mark.real("lm_eval")
def test_lm_eval_grades_each_example_of_a_local_task(served, task, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-servers-key")
    _, servers = served(headers={"authorization": "Bearer the-servers-key"})
    answers = harness.evaluate(servers, str(task), 12, lambda: False).values()
    assert {(one.kind, one.question, one.text, one.score) for one in answers} == {
        ("sums", f"{number} + 7 =", str(number + 7), 1) for number in range(12)
    }


@pytest.mark.real("lm_eval")
def test_a_task_that_scores_given_text_is_refused_with_the_reason(served, task):
    task.write_text(TASK.replace("generate_until", "loglikelihood").partition("generation_k")[0])
    with pytest.raises(ServerError, match="choose a task that generates"):
        harness.evaluate(served()[1], str(task), None, lambda: False)
