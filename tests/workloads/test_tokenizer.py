import pytest

from pertoken import hub
from pertoken.errors import InputError
from pertoken.http_client import Access, HttpClient
from pertoken.spec.workload import Random
from pertoken.workloads.tokenizer import Tokenizer
from tests.load.fake import FakeServer
from tests.workloads.samples import take


@pytest.mark.slow
def test_the_servers_tokenizer_gives_exact_lengths(tokenizer):
    def tokenize(call):
        ids = tokenizer.encode(call.body["prompt"], special=call.body["add_special_tokens"])
        call.answer(200, {"tokens": ids})

    with FakeServer(other=tokenize) as server:
        [prompt] = take(
            Random(input_tokens=500), 1, Tokenizer("alias", HttpClient(server.url, Access()))
        )
    assert tokenizer.count(prompt.content, special=True) == 500


@pytest.mark.parametrize(
    ("status", "body"),
    [(404, {}), (200, b"<html>"), (200, []), (200, {"tokens": "x"}), (200, {"tokens": [1]})],
)
def test_nonsense_from_the_server_leaves_a_word_for_a_token(status, body):
    with FakeServer(other=lambda call: call.answer(status, body)) as server:
        tokenizer = Tokenizer(server=HttpClient(server.url, Access()))
        [prompt] = take(Random(input_tokens=40), 1, tokenizer)
        assert tokenizer.count("some text") is None
    assert len(prompt.content.split()) == 40


def test_a_servers_alias_is_not_looked_up_on_the_hub(monkeypatch):
    monkeypatch.setattr(hub, "download", lambda *_: pytest.fail("asked the hub"))
    assert Tokenizer("our-secret-model").count("text") is None


def test_a_damaged_file_is_passed_over_unless_the_user_named_it(tmp_path):
    with pytest.raises(InputError, match=r"found no tokenizer\.json"):
        Tokenizer(str(tmp_path)).require_files()
    (tmp_path / "tokenizer.json").write_text("{}")
    assert Tokenizer(str(tmp_path)).count("text") is None
    with pytest.raises(InputError, match="not a tokenizer that can be read"):
        Tokenizer(str(tmp_path)).require_files()
