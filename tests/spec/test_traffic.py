import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013

from pertoken.errors import InputError
from pertoken.spec.document import read_document
from pertoken.spec.report_settings import from_flags, read_report_settings
from pertoken.spec.traffic import Traffic, parse_traffic

DAY = [8] * 12 + [40] * 12
rates = st.floats(0.001, 1e6)


@pytest.fixture
def study(tmp_path):
    def settings(text):
        (tmp_path / "study.yaml").write_text(text)
        return read_report_settings(read_document(tmp_path / "study.yaml").mapping("a study"))

    return settings


def write_log(path, header="created_at,prompt_tokens,completion_tokens"):
    """A day with 36 requests an hour until noon, and 72 after it, of 900 and 50 tokens."""
    times = [*range(0, 43_200, 100), *range(43_200, 86_400, 50)]
    path.write_text("\n".join([header, *(f"{1_767_225_600 + time},900,50" for time in times)]))
    return path


@pytest.mark.parametrize(
    ("text", "peak", "mean"),
    [
        ("40", 40, 40),
        (" 0.5 req/s", 0.5, 0.5),
        ("peak=40", 40, 40),
        ("peak=40,mean=18", 40, 18),
        ("Mean = 18 Peak = 40/s", 40, 18),
        ("{peak: 40, mean: 18}", 40, 18),
        ("peak=40,night=8", 40, 24),
        ("peak=40,night=0", 40, 20),
        (str(DAY), 40, 24),
        (f"{{hourly: {DAY}}}", 40, 24),
        (f"{{peak: 50, hourly: {DAY}}}", 50, 24),
    ],
)
def test_a_flag_and_a_study_take_the_same_forms(study, text, peak, mean):
    for traffic in from_flags(traffic=text).traffic, study(f"traffic: {text}").traffic:
        assert (traffic.peak, traffic.mean) == approx((peak, mean))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0", "must be from"),
        ("1e12", "must be from"),
        ("{peak: 0, mean: 3}", "above the peak"),
        ("-4", "neither a file nor a rate"),
        ("absent.csv", "neither a file nor a rate"),
        ("1,500", "without commas"),
        ("{peak: 40/min}", "not a number of requests a second"),
        ("{peak: nan}", "not a number"),
        ("{peak: 18, mean: 40}", "above the peak"),
        ("{peak: 8, night: 40}", "above the peak"),
        (f"{{peak: 30, hourly: {DAY}}}", "above the peak"),
        ("{peek: 40}", 'did you mean "peak"'),
        ("{mean: 18}", "takes a peak"),
        ("{peak: 40, mean: 18, night: 8}", "takes a peak"),
        ("{hourly: [1, 2, 3]}", "needs 24 rates"),
        ("peak=40,peak=30", "twice"),
    ],
)
def test_bad_traffic_names_the_cause(study, text, cause):
    with pytest.raises(InputError, match=f"--traffic: .*{cause}"):
        from_flags(traffic=text)
    with pytest.raises(InputError, match=f"study.yaml:2: .*{cause}"):
        study(f"bill: host\ntraffic: {text}")


@given(st.lists(rates, min_size=24, max_size=24), rates)
def test_traffic_is_written_as_it_is_read(hours, more):
    low, high = min(hours), max(hours)
    for traffic in (
        Traffic(peak=high, mean=low),
        Traffic.of_hours(hours),
        Traffic.of_hours(hours, high + more),
        Traffic.of_day_and_night(high, low),
    ):
        again = parse_traffic(traffic.text)
        assert [again.peak, again.mean] == approx([traffic.peak, traffic.mean])
        assert again.hourly == approx(traffic.hourly, rel=1e-6, abs=1e-8)


@pytest.mark.parametrize(
    ("text", "advises"),
    [("when,input_tokens\n1,2", True), ("time,input_tokens\nsoon,2", True), ("", False)],
)
def test_the_flag_says_how_it_takes_columns_where_they_would_help(tmp_path, text, advises):
    (log := tmp_path / "log.csv").write_text(text)
    with pytest.raises(InputError, match=r"^--traffic: .*log\.csv") as raised:
        from_flags(traffic=str(log))
    assert ("In the flag, columns follow the file" in str(raised.value)) == advises


def test_a_log_gives_its_rates_and_lengths(study, tmp_path):
    write_log(tmp_path / "odd.csv", "t,a,b")
    for traffic in (
        parse_traffic(str(write_log(tmp_path / "log.csv"))),
        parse_traffic("odd.csv,time=t,input_tokens=a, output_tokens=b", tmp_path),
        study("traffic: log.csv").traffic,
        study(
            "traffic: {path: odd.csv, columns: {time: t, input_tokens: a, output_tokens: b}}"
        ).traffic,
    ):
        assert (traffic.peak, traffic.mean) == approx((0.02, 0.015))
        assert (traffic.input_tokens, traffic.output_tokens) == (900, 50)
        assert "1,296 requests" in traffic.origin


def test_the_flag_can_answer_what_a_log_is_asked(tmp_path):
    (log := tmp_path / "log.csv").write_text("time,model\n0,a\n250,b\n500,a")
    with pytest.raises(InputError, match=r"seconds or milliseconds.*follow the file"):
        from_flags(traffic=str(log))
    assert from_flags(traffic=f"{log},time_format=ms,model=a").traffic.peak == 2


@pytest.mark.parametrize(("text", "share"), [("20%", 0.2), ("0.5", 0.5), ("0", 0), ("150%", 1.5)])
def test_headroom_is_a_share(text, share):
    assert from_flags(headroom=text).headroom == share


@pytest.mark.parametrize("text", ["20", "1.2", "-5%", "some"])
def test_doubtful_headroom_is_refused(text):
    with pytest.raises(InputError, match="like 20%"):
        from_flags(headroom=text)
