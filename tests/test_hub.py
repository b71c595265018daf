"""The hub's refusals, from a server that answers as the hub does."""

import pytest

from pertoken.hub import text_config
from tests.load.fake import FakeServer


@pytest.mark.parametrize(
    ("status", "code", "offline", "words"),
    [
        (401, "GatedRepo", "0", "it is gated"),
        (401, "RepoNotFound", "0", "check the name"),
        (404, "EntryNotFound", "0", "a file is missing"),
        (429, "", "0", "rate limit"),
        (200, "", "1", "HF_HUB_OFFLINE is set"),
    ],
)
@pytest.mark.slow
def test_a_refusal_is_explained(pertoken, tmp_path, status, code, offline, words):
    lines = [f"HTTP/1.1 {status} -", f"x-error-code: {code}", 'ratelimit: "api";r=0;t=0']
    head = "\r\n".join([*lines, "content-length: 0", "", ""])
    with FakeServer(other=lambda call: call.write(head.encode())) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": offline}
        done = pertoken("plan", "org/model", env=env | {"HF_TOKEN": ""})
    assert done.returncode == 2
    assert words in done.stderr


@pytest.mark.parametrize("key", ["text_config", "llm_config"])
def test_a_nested_language_model_is_found_unless_it_is_no_object(key):
    assert text_config({key: {"hidden_size": 8}}) == {"hidden_size": 8}
    assert text_config({key: "llama"}) == {key: "llama"}
