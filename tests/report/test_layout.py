import pytest
from rich.console import Console

from pertoken.report import tables
from pertoken.report.layout import Grid
from pertoken.results.loader import load_results
from pertoken.spec.report_settings import from_flags


@pytest.mark.parametrize(("width", "count"), [(80, 2), (100, 2), (120, 1)])
def test_a_fleets_size_and_bill_stay_in_one_table(searches, width, count):
    settings = from_flags(["h100=2", "h200=9"], traffic="peak=400,mean=180", api_price="1/4")
    [ranking] = load_results([searches], settings).rankings
    part = tables.fleet(ranking.rows) + tables.standings(ranking.rows)
    console = Console(width=width)
    with console.capture() as shown:
        console.print(Grid(tables.identity(ranking, 1)[:3], [part]))
    first, *others = (table.splitlines() for table in shown.get().split("\n\n"))
    assert 1 + len(others) == count
    # 400 × 1.2 / 20 = 24 copies, at $2 × 730 each.
    assert {"24", "$35,040", "cheapest"} <= set(first[2].split())
    assert "overloaded" in "".join(first)
    assert all("probe" not in line for table in others for line in table)


def test_a_flag_that_is_wider_than_its_column_breaks_after_a_hyphen():
    names = tables.TextColumn("", "Set-up", ["H100, max-num-batched-tokens 4096"], left=True)
    console = Console(width=80)
    with console.capture() as shown:
        console.print(Grid([names], [[tables.TextColumn("", "-" * 58, ["1"])]]))
    lines = [line[:20].strip() for line in shown.get().splitlines()[1:]]
    assert lines == ["H100,", "max-num-batched-", "tokens 4096"]
