"""Prices and limits as people type them, and sheets as spreadsheets save them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pertoken.errors import InputError
from pertoken.spec.document import read_document
from pertoken.spec.price import parse_price
from pertoken.spec.price_api import ApiPrice
from pertoken.spec.price_sheet import MOST_ROWS, SIZE_LIMIT, read_sheet
from pertoken.spec.report_settings import (
    ReportSettings,
    from_flags,
    parse_slo,
    read_report_settings,
)

CLEAN = {"h100": 1.91, "b200": 2.68}


@pytest.fixture
def sheet(tmp_path):
    def read(content, name="prices.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_sheet(tmp_path / name)

    return read


@pytest.mark.parametrize(
    ("text", "usd", "per"),
    [
        *((text, 1.91, "gpu") for text in ("1.91", "$1.91/hr", "1,91", "USD 1.91 per GPU-hour")),
        *((text, 2, "gpu") for text in ("1460/month", "$1,460.00 a month", "1 460 monthly")),
        ("0.0005/s", 1.8, "gpu"),
        ("15.28 per machine-hour", 15.28, "machine"),
        ("7300/node/month", 10, "machine"),
    ],
)
def test_a_price(text, usd, per):
    price = parse_price(text)
    assert (price.usd_per_hour, price.per) == (pytest.approx(usd), per)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,460/month", "could be 1.46 or 1460"),
        ("€2", "US dollars"),
        ("2 EUR", "US dollars"),
        ("-1", "zero or more"),
        ("nan", "not an amount"),
        ("1e99", "too large"),
        ("2k/month", "not a unit"),
        ("50 cents", "not a unit"),
        ("2/hour/month", "disagree"),
        ("1.2.3", "not a number"),
        ("1 2", "not a number"),
    ],
)
def test_a_bad_price(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_price(text)


@given(st.text("0123456789.,' $/e-+hrmo²٣", max_size=12))
def test_any_text_is_a_price_or_an_input_error(text):
    try:
        usd = parse_price(text).usd_per_hour
    except InputError:
        return
    assert 0 <= usd < 1e16


@pytest.mark.parametrize(
    "content",
    [
        "gpu,price\nh100,1.91\nb200,2.68",
        "h100,1.91\nb200,2.68\n",
        "Our prices\nh100;1,91\nb200;2,68\n",
        "\ufeffsep=;\r\nGPU prices, 2026;\r\n;\r\nGPU;Price\r\nH100;1,91 $\r\n;\r\nB200;$2,68\r\n",
        "GPU Type\tUSD/hr\nh100\t1.91\nb200\t2.68\n".encode("utf-16"),
        'Price ($/GPU-hour),Name,Notes\n"1,91",h100,"two\nlines"\n"2,68",b200,\n',
        "Monthly survey\ngpu,price per hour\nh100,1.91\nb200,2.68\n",
        "gpu,usd_per_month\nh100,1394.30\nb200,1956.40\n",
        'GPU,MonthlyPrice\nh100,"$1,394.30"\nb200,"$1,956.40"\n',
        "gpu,price,unit,currency\nh100,1.91,hour,USD\nb200,1956.4,month,usd\n",
        "Host,GPU,GPUs,Hourly price per GPU\nlab,h100,8,1.91\nlab,b200,4,2.68\n",
        "| GPU | Price |\n|---|--:|\n| h100 | 1.91 |\n| b200 | 2.68 |\n",
        "gpu,price\n# rented\nh100,1.91\nh200,n/a\ngpu,price\nh100,1.91\nb200,2.68\nAs of May\n",
    ],
)
def test_a_sheet_as_people_save_it(sheet, content):
    prices = {key.lower(): price.usd_per_hour for key, price in sheet(content).items()}
    assert prices == pytest.approx(CLEAN)


@given(st.lists(st.integers(1, 10**8), min_size=1, max_size=4), st.sampled_from([".,", ",.", ", "]))
def test_numbers_in_any_locale_read_back(tmp_path_factory, cents, marks):
    local = str.maketrans(".,", marks)
    rows = [f"host{n};{f'{value / 100:,.2f}'.translate(local)}" for n, value in enumerate(cents)]
    path = tmp_path_factory.getbasetemp() / "locale.csv"
    path.write_text("\n".join(["name;price", *rows]))
    assert [round(price.usd_per_hour * 100) for price in read_sheet(path).values()] == cents


@pytest.mark.parametrize(("other", "usd"), [("2,68", 1234), ("2.68", 1.234)])
def test_the_sheets_other_numbers_settle_a_doubtful_one(sheet, other, usd):
    assert sheet(f"gpu;price\nh100;1.234\nb200;{other}")["h100"].usd_per_hour == usd


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no header"),
        ("Karte;Preis\nh100;1,91", "no header"),
        ("gpu,price\n", "holds no price"),
        ("gpu;price\nh100;1.234", ":2: .*could be 1.234 or 1234"),
        ("gpu,price\nh100,1,91", ":2: 3 cells under 2"),
        ("gpu,price,source\nh100,1,91\nb200,2.68,x", ":2: .*one number or two cells"),
        ("gpu,price,notes\nh100,1,91", "one number or two cells"),
        ("gpu,price (€/h)\nh100,2", "US dollars"),
        ("gpu,price,currency\nh100,2,EUR", "US dollars"),
        ("Prices in EUR\ngpu,price\nh100,2", "US dollars"),
        ("Monthly rent\ngpu,price\nh100,1400", "names no period"),
        ("gpu,price (cents)\nh100,191", "not a unit"),
        ("gpu,price per month\nh100,2/hour", "disagree"),
        ("gpu,price,list price\nh100,1,2", "both give the price"),
        ("gpu,gpus,price\nh100,8,15.28", "one GPU or of all 8"),
        ("gpu,price\nh100,1\nH100,2", ":3: .*another price"),
        ("gpu,price\nh100,1\nh100-sxm,2\nH100 SXM,3", ":4: .*another price"),
        ("gpu,price\n,2", "names no GPU"),
        ("gpu,price\nh100,=A1*2", "not an amount"),
        ("gpu,purchase\nh100,25000", "lifetime"),
        ("gpu,purchase,lifetime,electricty\nh100,25000,3y,0.1", 'did you mean "electricity"'),
        ("gpu,price\n" + "".join(f"host{n},1\n" for n in range(1001)), "limited to 1,000"),
        ("gpu,price\n" + "h100,1\n" * MOST_ROWS, "limited to 500,000 rows"),
        (b"gpu,price\nh100,2 \x80", "UTF-8"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_sheet_names_the_cause(sheet, content, cause):
    with pytest.raises(InputError, match=rf"prices\.csv.*{cause}"):
        sheet(content)


def test_a_huge_sheet_is_refused_unread(tmp_path):
    with (tmp_path / "prices.csv").open("wb") as file:
        file.truncate(SIZE_LIMIT + 1)
    with pytest.raises(InputError, match="larger than the limit of 32 MiB"):
        read_sheet(tmp_path / "prices.csv")


def test_a_workbook_is_named_as_one(sheet):
    with pytest.raises(InputError, match="as CSV"):
        sheet(b"PK\x03\x04", "prices.xlsx")


def test_yaml_and_csv_say_the_same_of_owned_hardware(sheet):
    as_csv = sheet(
        "GPU,Price,Purchase price ($),Lifetime (years),Watts,PUE,Electricity ($/kWh),Source,Date\n"
        "h100,,26280,3,700,1.3,0.12,invoice,2026-01-05\nb200,2.68,,,,,,,\n"
    )
    as_yaml = sheet(
        "prices:\n  b200: 2.68\n  h100: {purchase: 26280, lifetime: 36 months, watts: 700 W, "
        "PUE: 1.3, electricity: 0.12/kWh, source: invoice, date: 2026-01-05}",
        "prices.yaml",
    )
    assert as_csv == as_yaml
    assert (as_csv["h100"].usd_per_hour, as_csv["h100"].date) == (1, "2026-01-05")


def test_a_flag_lies_over_the_sheet(sheet, tmp_path):
    sheet("gpu,price\nh100,1\nb200,2")
    prices = from_flags(["h100=3"], tmp_path / "prices.csv").prices
    assert {key: price.usd_per_hour for key, price in prices.items()} == {"h100": 3, "b200": 2}


def test_limits():
    typed = ["p99_ttft=2s, P50-TPOT<=50ms", "mean_e2el_ms:1500"]
    assert parse_slo(typed) == {"p99_ttft": 2, "median_tpot": 0.05, "mean_e2el": 1.5}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"prices": ["1.91"]}, "like h100=1.91"),
        ({"prices": ["h100=1,b200=2"]}, "one GPU"),
        ({"prices": ["h100=1", "H100=2"]}, "another price"),
        ({"slo": ["p99_ttft=2"]}, "length of time"),
        ({"slo": ["ttft=2s"]}, 'did you mean "p99_ttft"'),
        ({"slo": ["p99_ttft=0s"]}, "above zero"),
        ({"utilization": "60"}, "like 60%"),
        ({"utilization": "0"}, "above 0"),
        ({"bill": "all"}, "host, used"),
        ({"api_price": "0.6"}, "0.15/0.60"),
        ({"input_price_ratio": "-1"}, "like 0.25"),
    ],
)
def test_a_bad_flag(flags, cause):
    with pytest.raises(InputError, match=cause):
        from_flags(**flags)


def test_terms_made_in_python_are_checked_too():
    with pytest.raises(InputError, match="no limit"):
        ReportSettings(slo={"ttft": 2})
    with pytest.raises(InputError, match="utilization"):
        ReportSettings(utilization=60)


def test_a_studys_terms(sheet, tmp_path):
    prices = sheet("gpu,price\nh100,1")
    study = tmp_path / "study.yaml"
    study.write_text(
        "prices: prices.csv\nslo: {p99_ttft: 2s}\nutilization: 60%\nbill: used\n"
        "api_prices: {a/b: 0.15/0.60, c/d: {input: 1, output: 2}}\n"
    )
    assert read_report_settings(read_document(study).mapping("study")) == ReportSettings(
        prices=prices,
        slo={"p99_ttft": 2},
        utilization=0.6,
        bill="used",
        api_prices={"a/b": ApiPrice(input=0.15, output=0.6), "c/d": ApiPrice(input=1, output=2)},
    )
    study.write_text("prices:\n  h100: 2\n  b200: {price: 3, sorce: me}\n")
    with pytest.raises(InputError, match=r'study.yaml:3: .*did you mean "source"'):
        read_report_settings(read_document(study).mapping("study"))
