"""The workbook's stored values, and its formulas as the real LibreOffice calculates them."""

import json
import subprocess
from functools import cache
from itertools import count
from pathlib import Path

import openpyxl
import pytest
from msgspec.structs import replace

from pertoken.report.workbook import columns
from pertoken.results.loader import load_results
from pertoken.spec.price import Power, Price
from pertoken.spec.report_settings import ReportSettings, from_flags
from pertoken.spec.traffic import Traffic
from tests.report.outputs import sheet_lines, written
from tests.results.builder import (
    closed_loop,
    gpu_samples,
    store_imported,
    store_run,
    store_sessions,
    trial,
)

VECTORS = json.loads((Path(__file__).parents[1] / "data/fleet-vectors.json").read_text("utf-8"))
PRICES = ["h100=2", "h200=3"]
DAY = {"traffic": "peak=400,night=80", "api_price": "0.02/0.1"}
OWNED = Price(usd_per_hour=0.5, power=Power(usd_per_kwh=0.3, other_watts=100))
# For each case: the flags that the workbook is made with, the edits, and the flags that they equal.
EDITS = {
    "a price": ({}, {"H200": 1}, {"prices": ["h200=1"]}),
    "a first price": ({}, {"RTX 5090": 0.25}, {"prices": ["rtx5090=0.25"]}),
    "free GPUs": ({}, {"H100 SXM": 0, "H200": 0}, {"prices": ["h100=0", "h200=0"]}),
    "first traffic": ({}, {"Peak, requests/s": 70}, {"traffic": "70"}),
    "no traffic": (DAY, {"Peak, requests/s": None}, {"traffic": None}),
    "a price under traffic": (DAY, {"H200": 2.1}, {"prices": ["h200=2.1"]}),
    "the peak": (DAY, {"Peak, requests/s": 5}, {"traffic": "peak=5,night=1"}),
    "the mean": (DAY, {"Mean, requests/s": 50}, {"traffic": "peak=400,mean=50"}),
    "the headroom": (DAY, {"Headroom": 0.75}, {"headroom": "75%"}),
    "the API": (DAY, {"API": 0.9}, {"api_price": "0.9/0.9"}),
    "a first API": ({"traffic": "400"}, {"API": 0.9}, {"api_price": "0.9/0.9"}),
    "rent for an owned GPU": (DAY | {"owned": True}, {"H200": 1}, {"prices": ["h200=1"]}),
    "traffic for an owned GPU": (DAY | {"owned": True}, {"Headroom": 0}, {"headroom": "0"}),
}


def settings(prices=(), owned=False, **flags):
    base = from_flags(PRICES)
    base = replace(base, prices=base.prices | {"h200": OWNED}) if owned else base
    return from_flags(prices, slo=["p99_ttft=400ms"], utilization="80%", **flags).over(base)


def values(path):
    return openpyxl.load_workbook(path, data_only=True)


def edited(book, edits):
    for label, cell, *_ in (*book["Prices"], *book["Traffic"]):
        cell.value = edits.get(label.value, cell.value)
    return book


def recalculated(books, folder):
    """openpyxl drops the stored values of formulas, so LibreOffice must calculate each one."""
    files = {name: folder / f"{number}.xlsx" for number, name in enumerate(books)}
    for name, file in files.items():
        books[name].save(file)
    command = ["soffice", f"-env:UserInstallation={(folder / 'profile').as_uri()}", "--headless"]
    command += ["--convert-to", "xlsx", "--outdir", folder / "out", *files.values()]
    subprocess.run(command, check=True, capture_output=True, timeout=120)
    return {name: values(folder / "out" / file.name) for name, file in files.items()}


def answer(book):
    return {line["Model"]: line["Widget-8B"] for line in sheet_lines(book["Answers"])}


def assert_same(lines, expected):
    assert len(lines) == len(expected) > 0
    for line, right in zip(lines, expected, strict=True):
        assert line == pytest.approx(right)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two checkpoints on three GPUs. The H100 is too slow at concurrency 16, and one run failed."""
    folder = tmp_path_factory.mktemp("runs")
    for gpu, step in (("h100-sxm", 0.009), ("h200", 0.007), ("rtx5090", 0.02)):
        for users in (2, 4, 16):
            requests = closed_loop(64, users, 3 * step * users, step)
            store_run(folder, trial(gpu, 1, users), requests, gpu_samples(requests))
    store_run(folder, trial("h200", 2, model="acme/Widget-8B-FP8"))
    store_run(folder, trial("h200", 4), status="failed")
    return folder


@pytest.fixture(scope="module")
def books(runs, hostile, searches, tmp_path_factory):
    """For each case: the workbook that it should equal, and what LibreOffice made of the edits."""
    folder, expected, changed = tmp_path_factory.mktemp("books"), {}, {}
    paths = (folder / f"made-{number}.xlsx" for number in count())

    def made(results):
        return written(results, next(paths))

    @cache
    def made_with(**flags):
        return made(load_results([runs], settings(**flags)))

    for name, (flags, edits, equal_flags) in EDITS.items():
        expected[name] = values(made(load_results([runs], settings(**flags | equal_flags))))
        file = made_with(**flags)
        changed[name] = edited(openpyxl.load_workbook(file), edits)
    changed["mean above peak"] = edited(openpyxl.load_workbook(file), {"Mean, requests/s": 401})
    store_sessions(other := folder / "other", "redis", 0.1, external=0.6)
    store_imported(
        other, trial("h200", model="embed"), total_output_tokens=None, median_ttft_ms=None
    )
    unedited = {
        "searches": load_results([searches], from_flags(PRICES, **DAY)),
        "traffic": load_results([runs], settings(owned=True, **DAY)),
        "a store and embeddings": load_results([other], from_flags([*PRICES, "redis=1"], **DAY)),
        "hostile names": hostile,
    }
    for name, results in unedited.items():
        expected[name], changed[name] = values(file := made(results)), openpyxl.load_workbook(file)
    store_run(one := folder / "one")
    for vector in VECTORS:
        traffic = Traffic(**vector["traffic"])
        terms = ReportSettings(traffic=traffic, headroom=vector["headroom"])
        book = changed[vector["name"]] = openpyxl.load_workbook(made(load_results([one], terms)))
        put_copy(book["Widget-8B"], **vector["copy"])
    return expected, recalculated(changed, folder)


def put_copy(sheet, rate, gpus, owned, output_tokens, total_tokens, **usd):
    facts = {
        "Requests/s that a copy sustains": rate,
        "GPUs billed": gpus,
        "Owned": "yes" if owned else "no",
        "Output tokens per request": output_tokens,
        "Total tokens per request": total_tokens,
        "Rent and idle electricity per hour, USD": usd["fixed_usd_per_hour"],
        "Electricity at full load per hour, USD": usd["busy_usd_per_hour"],
        "API price per million, USD": usd["api_usd_per_million_total"],
    }
    for heading, cell in sheet.columns:
        cell.value = facts.pop(heading.value, cell.value)
    assert not facts


@pytest.mark.real("soffice")
@pytest.mark.parametrize("case", EDITS)
def test_an_edit_gives_what_the_command_would(books, case):
    expected, calculated = (each[case] for each in books)
    assert_same(sheet_lines(calculated["Answers"]), sheet_lines(expected["Answers"]))
    assert_same(sheet_lines(calculated["Ranking"]), sheet_lines(expected["Ranking"]))

    def trials(book):
        # Findings mention missing prices, and a caveat names the best-ranked rival.
        texts = {"Findings": None, columns.title("caveats"): None}
        lines = (line | texts for line in sheet_lines(book["Widget-8B"]))
        return sorted(lines, key=lambda line: (line["Set-up"], line["Load"]))

    assert_same(trials(calculated), trials(expected))


@pytest.mark.real("soffice")
@pytest.mark.parametrize("case", ["searches", "traffic", "a store and embeddings", "hostile names"])
def test_every_stored_value_is_what_its_formula_gives(books, case):
    stored, calculated = (each[case] for each in books)
    for sheet in stored.worksheets[:-1]:
        assert_same(sheet_lines(calculated[sheet.title]), sheet_lines(sheet))


@pytest.mark.real("soffice")
@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["name"])
def test_the_fleets_formulas_give_the_vectors(books, vector):
    [line] = sheet_lines(books[1][vector["name"]]["Widget-8B"])
    shown = {key: line[columns.title(key)] for key in vector["expected"]}
    assert shown == pytest.approx(vector["expected"])


@pytest.mark.real("soffice")
def test_impossible_traffic_names_no_winner(books):
    book = books[1]["mean above peak"]
    assert answer(book)["Set-up"] == "Needs a price, or valid traffic"
    assert book["Traffic"]["B5"].value == "Mean is above peak"


def test_it_opens_with_the_winner_and_a_sheet_for_each_family(runs, tmp_path):
    results = load_results([runs], settings(traffic="100"))
    book = values(written(results, tmp_path / "a.xlsx"))
    assert book.sheetnames == ["Answers", "Ranking", "Prices", "Traffic", "Widget-8B", "Runs"]
    winner = answer(book)
    # At concurrency 16, an H200 takes 0.336 s + 20 × 7 ms, so it serves 33.6 requests a second.
    assert (winner["Set-up"], winner["Load"]) == (results.trials[0].name, "16")
    assert (winner["Copies needed"], winner["Per month, USD"]) == (4, 4 * 3 * 730)


def test_two_hosts_with_one_gpu_have_a_price_each(tmp_path):
    for host in ("east", "west"):
        store_run(tmp_path, trial("h200", host=host))
    book = values(
        written(load_results([tmp_path], from_flags(["east=2", "west=2"])), tmp_path / "a.xlsx")
    )
    lines = [(line["Item"], line["Source"]) for line in sheet_lines(book["Prices"])]
    assert lines[:2] == [("H200", "on east"), ("H200", "on west")]


def test_it_says_which_rows_may_win(searches, tmp_path):
    results = load_results([searches], from_flags(["h100=2", "h200=9"]))
    lines = sheet_lines(values(written(results, tmp_path / "a.xlsx"))["Widget-8B"])
    assert [[line[k] for k in ("Load", "May win", "Rank", "Standing")] for line in lines] == [
        ["answer 20/s", "yes", 1, "cheapest"],
        ["answer 30/s", "yes", 2, None],
        ["25/s", "no", None, "overloaded"],
        ["probe 32", "no", None, None],
    ]
