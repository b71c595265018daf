import pytest

from pertoken import workloads
from pertoken.errors import InputError
from pertoken.spec.workload import Sonnet
from tests.workloads.samples import WORDS, common_words, take

KNOWN = [word for number, word in enumerate(WORDS) if number % 3]
LINES = [" ".join(KNOWN[at : at + 6 + at % 5]) for at in range(0, 480, 12)]


@pytest.fixture
def poem(tmp_path):
    (tmp_path / "poem.txt").write_text("\n\n".join(LINES))
    return str(tmp_path / "poem.txt")


@pytest.mark.parametrize("length", [550, 3000])
def test_prompts_are_whole_lines_within_half_a_line_of_the_length(poem, tokenizer, length):
    prompts = take(Sonnet(path=poem, input_tokens=length), 20, tokenizer)
    for prompt in prompts:
        assert prompt.content.startswith("user says")
        assert set(prompt.content.splitlines()[2:-1]) <= set(LINES)
        assert prompt.input_tokens == tokenizer.count(prompt.content, special=True)
        assert (prompt.input_tokens, prompt.output_tokens) == (pytest.approx(length, abs=5), 150)
    assert len({prompt.content for prompt in prompts}) == 20


def test_the_prefix_is_shared_within_a_run_and_not_between_runs(poem, tokenizer):
    texts = [prompt.content for prompt in take(Sonnet(path=poem), 20, tokenizer)]
    assert min(common_words(texts[0], text) for text in texts) == pytest.approx(200, abs=20)
    assert common_words(texts[0], take(Sonnet(path=poem), 1, tokenizer, salt=2)[0].content) < 4


def test_shards_change_no_prompt(poem):
    workload = Sonnet(path=poem, endpoint="chat")
    assert take(workload, 4, shard=(1, 2)) == take(workload, 8)[1::2]
    assert workloads.kind(workload).label == "sonnet poem.txt, 550 in, 150 out, 200 shared"


@pytest.mark.parametrize(
    ("text", "message"),
    [("\n \n", "several different lines"), (f"{'a' * 9000}\n{'b' * 9000}", "too long for the")],
    ids=["empty", "long lines"],
)
def test_refusals(tmp_path, text, message):
    (tmp_path / "poem.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        take(Sonnet(path=str(tmp_path / "poem.txt")), 1, max_model_len=1000)
