import csv
import json
import random
from datetime import UTC, datetime

import pytest

from pertoken.errors import InputError
from pertoken.request_log.reader import Log, Options
from tests.workloads.samples import json_lines

NOON = datetime(2026, 3, 14, 12, tzinfo=UTC).timestamp()


@pytest.fixture
def log(tmp_path):
    def opened(content, model=None, **columns):
        if isinstance(content, str):
            (tmp_path / "log").write_text(content, "utf-8")
        else:
            json_lines(tmp_path / "log", content)
        return Log(str(tmp_path / "log"), Options(tuple(columns.items()), model))

    return opened


def shape(log):
    return [(row.time - NOON, row.input_tokens, row.output_tokens) for row in log]


def times(log, *cells, column="time", **columns):
    return [row.time for row in log([{column: cell} for cell in cells], **columns)]


USAGE = {"prompt_tokens": 30, "completion_tokens": 4}


@pytest.mark.parametrize(
    "content",
    [
        "created_at,prompt_tokens,completion_tokens\n2026-03-14T12:00:00Z,30,4\n",
        "Model\n\nDate;Time;Tokens In;Tokens Out\n14.03.2026;12:00:00;30;4\nTotal;Total;30;4",
        f"ts\tusage.prompt_tokens\tusage_completion_tokens\n{NOON}\t30\t4\n",
        f'ts,usage\n{NOON},"{{""prompt_tokens"": 30, ""completion_tokens"": 4}}"\n',
        [{"created": NOON, "usage": USAGE}],
        [{"endTime": NOON + 9, "startTime": NOON, "response_time": 9, **USAGE}],
        [{"response": {"status_code": 200, "body": {"created": NOON, "usage": USAGE}}}],
        [{"ts": NOON, "gen_ai.usage.input_tokens": "30", "gen_ai.usage.output_tokens": 4.0}],
        [
            {
                "ts": NOON,
                "usage": {"input_tokens": 5, "output_tokens": 4}
                | {"cache_read_input_tokens": 20, "cache_creation_input_tokens": 5},
            }
        ],
        [{"ts": NOON, "input_tokens": 10, "cache_read_input_tokens": 20, "output_tokens": 4}],
        [
            {"ts": NOON, "gen_ai.usage.input_tokens": 30, "gen_ai.usage.output_tokens": 4}
            | {"gen_ai.usage.cache_creation.input_tokens": 20}
        ],
        [
            {
                "createTime": NOON,
                "usageMetadata": {"promptTokenCount": 30}
                | {"candidatesTokenCount": 1, "thoughtsTokenCount": 3},
            }
        ],
        [{"startTime": NOON, "usageDetails": {"input": 30, "output": 4}}],
        [{"started_at": NOON, "ai": {"proxy": {"usage": USAGE}}}],
        [{"_source": {"@timestamp": NOON, **USAGE}}],
        [{"time_local": "14/Mar/2026:12:00:00 +0000", "jsonPayload": USAGE}],
        [{"ts": NOON, "messages": {}, "proxy_server_request": {}, **USAGE}],
        [{"ts": NOON, "messages": "redacted-by-litellm", **USAGE}],
        f"id,ts,id,messages,prompt_tokens,completion_tokens\n1,{NOON},2,{{}},30,4",
    ],
    ids=range(19),
)
def test_usual_columns_are_recognised(log, content):
    assert shape(log(content)) == [(0, 30, 4)]


def test_a_proxys_bytes_and_a_models_limit_are_not_tokens(log):
    sizes = {"request_length": 5000, "response_length": 9000, "context_length": 8192}
    found = log([{"ts": NOON, **sizes}])
    assert (shape(found), found.ignored) == ([(0, None, None)], [*sizes])


@pytest.mark.parametrize(
    ("column", "served", "failed"),
    [
        ("success", "t", "f"),
        ("error", "f", "t"),
        ("error", "{}", "oops"),
        ("error_code", "0.0", "13.0"),
        ("response_code", "200", "503"),
        ("response_status", "200", "-1"),
        ("status", "2.00E+02", "5.00E+02"),
    ],
)
def test_a_failure_as_databases_and_proxies_write_it(log, column, served, failed):
    found = log(f"ts,{column}\n{NOON},{served}\n{NOON + 1},{failed}")
    assert ([row.time for row in found], found.skipped) == ([NOON], {"failed": 1})


def test_columns_maps_other_names_and_wins_over_the_usual_ones(log):
    row = {"timestamp": 1, "meta": {"seen": NOON, "sizes": {"q": 30}}, "a": 4, "prompt_tokens": 9}
    found = log([row], time="meta.seen", prompt_tokens="meta.sizes.q", output_tokens="A")
    assert shape(found) == [(0, 30, 4)]
    assert found.ignored == ["timestamp", "prompt_tokens"]


def test_columns_maps_a_table_in_which_no_name_is_usual(log):
    found = log(f"Calls\nw;x;y\n{NOON};30;4", time="w", input_tokens="x", output_tokens="y")
    assert shape(found) == [(0, 30, 4)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "recieved"}, 'no column "recieved" for time; did you mean "received"'),
        ({"received": "time"}, '"received" is not a field'),
        ({"time_format": "seconds"}, "time_format is s, ms"),
        ({"time_zone": "Mars/Base"}, "is not a time zone"),
        ({"model": "m"}, "no column of models"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(log, options, message):
    with pytest.raises(InputError, match=message):
        log([{"received": NOON, **USAGE}], **options)


def test_rows_that_are_no_served_request_are_counted_by_reason(log):
    good = {"ts": NOON, "model": "m", "status": "OK", "error": None, "usage": USAGE}
    changes = [
        *({"status": status} for status in (429, "500", "failure", "Timed out")),
        {"error": {"message": "overloaded"}, "usage": None},
        {"usage": USAGE | {"completion_tokens": 0}},
        *({"usage": None}, {"ts": ""}, {"usage": USAGE | {"prompt_tokens": "N/A"}}),
        *({"model": "other"}, {"url": "/v1/embeddings"}),
    ]
    found = log([{}, *(good | change for change in changes), good], model="M")
    assert shape(found) == [(0, 30, 4)]
    assert found.skipped == {"failed": 6, "blank": 4, "of other models": 1, "of other endpoints": 1}


def test_an_access_log_counts_only_calls_to_the_model(log):
    calls = ["GET /health", "GET /v1/models", "POST /v1/completions", "POST /v2/models/m/generate"]
    calls.append("What are embeddings?")
    rows = "".join(f"{NOON},{call} HTTP/1.1,{ok}\n" for call in calls for ok in (0, 1))
    found = log(f"time,request,success\n{rows}")
    assert (len(list(found)), found.skipped) == (3, {"of other endpoints": 4, "failed": 3})


def test_a_gateways_row_without_a_body_is_blank(log):
    found = log([{"ts": NOON, "request": body} for body in (None, {"prompt": "See /health"}, {})])
    assert (len(list(found)), found.skipped) == (1, {"blank": 2})


def test_a_column_of_errors_may_first_appear_late(log):
    rows = [{"ts": NOON}] * 300
    assert len(list(log([*rows, {"ts": NOON, "oops": "x"}], error="oops"))) == 300
    with pytest.raises(InputError, match='no column "oops"'):
        list(log(rows, error="oops"))


def test_counts_under_the_heading_prompt_are_not_sent_as_text(log):
    text = f"time,prompt,completion\n{NOON},30,4"
    with pytest.raises(InputError, match="holds numbers, not text"):
        log(text)
    assert shape(log(text, input_tokens="prompt", output_tokens="completion")) == [(0, 30, 4)]


def test_a_file_of_prompts_may_have_any_other_column_and_any_text(log):
    rows = [{"prompt": "Mend this", "error": "TypeError", "status": "failed"}, {"prompt": "None"}]
    assert [row.body.text for row in log(rows)] == ["Mend this", "None"]


@pytest.mark.parametrize(
    ("cell", "columns"),
    [
        *((NOON * scale, {}) for scale in (1, 1e3, 1e6)),
        (str(int(NOON) * 10**9), {}),
        ("2026-03-14T17:30:00+05:30", {}),
        ("2026-03-14 12:00:00 UTC", {}),
        ("2026-03-14 13:00:00 +0100 CET", {}),
        ("2026/3/14 12:00", {}),
        ("3/14/2026 12:00:00 PM", {}),
        ("14/03/2026 12:00", {}),
        ("14 Mar 2026 12:00:00.000", {}),
        ("14/Mar/2026:13:00:00 +0100", {}),
        ("2026-03-14 07:00:00 CDT", {"time_zone": "America/Chicago"}),
        ("14-03-26 12h", {"time_format": "%d-%m-%y %Hh"}),
    ],
)
def test_a_time_in_each_usual_form(log, cell, columns):
    assert times(log, cell, **columns) == pytest.approx([NOON], abs=1e-3)


@pytest.mark.parametrize(
    ("cells", "question", "answer", "gap"),
    [
        ((0, 1500), "seconds or milliseconds", {"time_format": "ms"}, 1.5),
        (
            ("03/04/2026 0:00", "04/04/2026 0:00"),
            "day or",
            {"time_format": "%d/%m/%Y %H:%M"},
            86400,
        ),
        (("2026-01-05 9:00 CST", "2026-01-05 9:01 CST"), "which zone", {"time_zone": "UTC"}, 60),
        (("2026-01-05 09:00Z", "2026-01-05 10:01"), "some of", {"time_zone": "Europe/Paris"}, 60),
    ],
    ids=["unit", "date", "abbreviation", "mixed"],
)
def test_an_ambiguous_time_gets_a_question_that_columns_answers(log, cells, question, answer, gap):
    with pytest.raises(InputError, match=rf"log:\d: .*{question}.*{next(iter(answer))}"):
        times(log, *cells)
    first, second = times(log, *cells, **answer)
    assert second - first == gap


def test_a_spreadsheets_day_numbers_are_named_as_such(log):
    with pytest.raises(InputError, match="format them as dates"):
        times(log, 46095.5)


@pytest.mark.parametrize(("column", "gap"), [("time_ms", 2), ("arrivalTimeSec", 2000)])
def test_a_columns_name_may_give_its_unit(log, column, gap):
    assert times(log, 0, 2000, column=column) == [0, gap]


def test_one_clear_date_settles_the_order_for_the_rest(log):
    first, second = times(log, "31/03/2026 0:00", "01/04/2026 0:00")
    assert second - first == 86400
    with pytest.raises(InputError, match=r"log:2: .* is not a time"):
        times(log, "31/03/2026 0:00", "04/13/2026 0:00")


def test_the_hour_that_daylight_saving_repeats_is_not_folded(log):
    clocks = ["01:55", "02:10", "02:35", "02:55", "02:10", "02:35", "03:05"]
    found = times(log, *(f"2026-10-25 {clock}" for clock in clocks), time_zone="Europe/Paris")
    assert [(time - found[0]) / 60 for time in found] == [0, 15, 40, 60, 75, 100, 130]


def test_json_lines_under_a_comment_are_not_taken_for_a_table(log):
    with pytest.raises(InputError, match="log:1: not valid JSON"):
        log('# Exported today\n{"prompt": "Hello"}\n')


def test_any_request_survives_a_csv_cell(tmp_path):
    rng = random.Random(0)
    pieces = ['"', '""', ",", ";", "\n", "\n\n", " ", "é", "{", "word"]
    texts = ["a" + "".join(rng.choices(pieces, k=rng.randrange(12))) + "z" for _ in range(200)]
    texts.append("long\n" * 40_000 + "z")
    bodies = [json.dumps({"messages": [{"role": "user", "content": text}]}) for text in texts]
    for column, cells in [("prompt", texts), ("request_body", bodies)]:
        with (path := tmp_path / f"{column}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([(column, "id"), *((cell, 1) for cell in cells)])
        assert [row.body.text for row in Log(str(path), Options())] == texts


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('1,"open\n2,3\n', "log:2: a quote in this row is not closed"),
        ("1,2,3\n", "log:2: 3 cells under 2 headings"),
        ("1,2\n1.500,2", 'log:3: "1.500" is not a number of tokens'),
    ],
)
def test_a_damaged_table_names_its_line(log, rows, message):
    with pytest.raises(InputError, match=message):
        list(log(f"prompt_tokens,completion_tokens\n{rows}"))
