"""A study's own text and log reach a remote host, and its run says what they held."""

from tests.hosts.conftest import SSH
from tests.workloads.samples import WORDS, json_lines, write_tokenizer


@SSH
def test_a_text_and_a_log_are_sent_from_a_remote_host(lab, sshd):
    host, model = sshd("far"), write_tokenizer(lab.folder / "tiny")
    (lab.folder / "notes.txt").write_text(" own ".join(WORDS))
    bodies = [{"prompt": f"row {n}", "max_tokens": 10} for n in range(2)]
    json_lines(lab.folder / "log", [{"ts": 1.8e9 - n, "request": bodies[n]} for n in range(2)])
    workloads = [
        {"text": "notes.txt", "input_tokens": 40, "output_tokens": 10},
        {"kind": "trace", "path": "log"},
    ]
    load = {"concurrency": 1, "requests": 2, "warmup": 0}
    lab.study({"far": host.entry}, {"model": model}, workload=workloads, load=load)
    assert lab.measure().errors == []
    assert len(list((host.home / ".cache/pertoken/files").iterdir())) == 2
    *cut, first, second = lab.noted("requests")[-4:]
    assert all(" own " in request["prompt"] for request in cut)
    assert [one["prompt"][-5:] for one in (first, second)] == ["row 1", "row 0"]
    assert all(run["trial"]["workload_digest"] for run in lab.runs())
    assert any("log: The file has 2 requests over 1 s" in note for note in lab.heard.notes)
    assert sum("has 2 requests" in (run["workload_note"] or "") for run in lab.runs()) == 1
