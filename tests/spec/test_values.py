import pytest

from pertoken.errors import InputError
from pertoken.spec.values import parse_seconds
from pertoken.units import duration_text


@pytest.mark.parametrize(
    ("text", "seconds"), [("15m30s", 930), (" 1H30M ", 5400), ("1.5h", 5400), ("2s 500ms", 2.5)]
)
def test_a_length_of_time_may_have_several_units(text, seconds):
    assert parse_seconds(text) == seconds


@pytest.mark.parametrize("seconds", [45, 678, 3600, 4800])
def test_a_printed_length_of_time_can_be_typed_again(seconds):
    assert parse_seconds(duration_text(seconds)) == seconds


@pytest.mark.parametrize("text", ["", "30", "1h30", "30s1m", "1s 2s", "1h30x", "1:30", "1e3s"])
def test_a_length_of_time_is_not_guessed(text):
    with pytest.raises(InputError, match="not a length of time"):
        parse_seconds(text)
