"""A trial's costs, fleet and rank as spreadsheet formulas.

They repeat results/cost.py, fleet.py and ranking.py, and tests hold them to those in LibreOffice.
In a formula, "{key}" is the cell of the same row in that column, and "{key_all}" is that column's
range over the rivals. The capitalized names are cells of the sheet of traffic.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pertoken.results.cost import THROUGHPUT_OF, token_rates
from pertoken.results.fleet import SECONDS_PER_MONTH, Copy
from pertoken.results.trials import TrialResult
from pertoken.spec.price import HOURS_PER_MONTH


class PriceCells(NamedTuple):
    """Where the workbook has a price, and its yes or no for whether electricity is added."""

    usd: str
    owned: str


def hourly(trial: TrialResult, prices: Sequence[PriceCells | None]) -> Iterator[tuple[str, str]]:
    """What one copy costs per hour. `prices` has the cells for each charge of its bill."""
    needed, fixed, busy, owned = [], [], [], []
    for charge, cells in zip(trial.bill.charges, prices, strict=True):
        if not cells or not charge.quantity:
            return
        # A blank cell counts as $0, which is right only for a store.
        needed += [] if charge.is_store else [f"ISNUMBER({cells.usd})"]
        fixed.append(f"{charge.quantity!r}*N({cells.usd})")
        if charge.is_owned:
            owned.append(flag := f'{cells.owned}="yes"')
            fixed.append(f"IF({flag},{charge.idle_electricity_usd_per_hour!r},0)")
            busy.append(f"IF({flag},{charge.busy_electricity_usd_per_hour or 0!r},0)")
            if charge.busy_electricity_usd_per_hour is None and not charge.is_store:
                needed.append(f"NOT({flag})")
    yield "fixed_usd_per_hour", _only_if(needed, "+".join(fixed))
    if owned:
        yield "busy_usd_per_hour", "+".join(busy)
        yield "owned", f'IF(OR({",".join(owned)}),"yes","no")'


def costs(trial: TrialResult, api_input: str, api_output: str) -> Iterator[tuple[str, str]]:
    """The costs per million tokens. The API's two prices are in the cells that are named."""
    row = trial.row
    usd = "{fixed_usd_per_hour}+{busy_usd_per_hour}*{utilization}"
    yield "usd_per_hour", _given(["fixed_usd_per_hour"], usd)
    for key, speed in THROUGHPUT_OF.items():
        if getattr(row, speed):
            usd = f"{{usd_per_hour}}*1E6/(3600*{{{speed}}}*{{utilization}})"
            yield key, _given(["usd_per_hour"], usd)
    inputs, total, _ = token_rates(row)
    if inputs is not None and total:
        share = inputs / total
        usd = f"{api_input}*{share!r}+{api_output}*{1 - share!r}"
        yield "api_usd_per_million_total", _only_if([f"COUNT({api_input},{api_output})=2"], usd)


def fleet(copy: Copy, by_the_hour: bool) -> Iterator[tuple[str, str]]:
    """The fleet of a trial that may win. `by_the_hour` says that the traffic has hourly rates."""
    copies = "ROUNDUP(ROUND({}*(1+Headroom)/{{rate}},9),0)"
    yield "copies_needed", _only_if(['TrafficCheck="OK"'], f"MAX(1,{copies.format('PeakRate')})")
    if copy.gpus is not None:
        yield "gpus_needed", _given(["copies_needed"], "{copies_needed}*{gpu_count}")
    busy = "MeanRate/{rate}"
    yield "fleet_utilization", _given(["copies_needed"], busy + "/{copies_needed}")

    def bill(count: str) -> str:
        return f"{HOURS_PER_MONTH}*({count}*{{fixed_usd_per_hour}}+{{busy_usd_per_hour}}*{busy})"

    yield "usd_per_month", _given(["copies_needed", "fixed_usd_per_hour"], bill("{copies_needed}"))
    mean_copies = "(1+({copies_needed}-1)*MeanRate/PeakRate)"
    if by_the_hour:
        each = copies.format("HourlyRates")
        mean = f"SUMPRODUCT({each}+({each}=0))/ROWS(HourlyRates)"
        mean_copies = f'IF(HourlyApplies="yes",{mean},{mean_copies})'
    rented = ["ISNUMBER({usd_per_month})", '{owned}="no"']
    yield "scaled_usd_per_month", _only_if(rented, bill(mean_copies))
    requests = f"MeanRate*{SECONDS_PER_MONTH}"
    for tokens in ("output", "total"):
        usd = f"{{usd_per_month}}*1E6/({requests}*{{{tokens}_tokens}})"
        yield f"served_usd_per_million_{tokens}", _given(["usd_per_month", f"{tokens}_tokens"], usd)
    api = "{api_usd_per_million_total}*{total_tokens}/1E6"
    needed = ["copies_needed", "api_usd_per_million_total"]
    yield "api_usd_per_month", _given(needed, f"{api}*{requests}")
    cheaper = 'IF({api_usd_per_month}<{usd_per_month},"API","fleet")'
    yield "cheaper", _given(["api_usd_per_month", "usd_per_month"], cheaper)
    # `saved` is what a fully loaded copy takes off the API's bill in an hour.
    at_full_load = f"{api}*{{rate}}*3600-{{busy_usd_per_hour}}"
    saved = f"(MeanRate/PeakRate/(1+Headroom)*({at_full_load}))"
    fixed, gain = "{fixed_usd_per_hour}", f"({saved}-{{fixed_usd_per_hour}})"
    steps = f"MAX(1,ROUNDUP(ROUND({fixed}/{gain},9),0))"
    peak = f"{steps}*{{rate}}/(1+Headroom)*{fixed}/{saved}"
    turns = _only_if([f"ROUND({gain},9)>0"], peak)
    yield "break_even_peak_rate", _given(["api_usd_per_month", "usd_per_month"], turns)


def api_bill() -> Iterator[tuple[str, str]]:
    """The monthly bill of a hosted API that may win. Its costs per token are plain values."""
    usd = f"{{usd_per_million_total}}*{{total_tokens}}/1E6*MeanRate*{SECONDS_PER_MONTH}"
    yield "usd_per_month", _only_if(['TrafficCheck="OK"'], usd)
    for key in THROUGHPUT_OF:
        yield f"served_{key}", _given(["usd_per_month", key], f"{{{key}}}")


def rank(trial: TrialResult, sizes_fleets: bool) -> Iterator[tuple[str, str]]:
    """The rank of a trial that may win. `sizes_fleets` says that some rival has a known rate."""
    cost = trial.row.ranked_key
    bill = _given(["usd_per_month"], "ROUND({usd_per_month},6)")
    yield "ranked_by", f'IF(PeakRate="",{{{cost}}},{bill})' if sizes_fleets else f"{{{cost}}}"
    # A rival is ahead if its bill is lower, or else its cost per token, or if it is faster.
    ahead = "(ROW({ranked_by_all})<ROW({ranked_by}))"
    for key, sign in ((THROUGHPUT_OF[cost], ">"), (cost, "<"), ("ranked_by", "<")):
        ahead = f"(({{{key}_all}}{sign}{{{key}}})+({{{key}_all}}={{{key}}})*{ahead})"
    yield "rank", _given(["ranked_by"], f"1+SUMPRODUCT(ISNUMBER({{ranked_by_all}})*{ahead})")
    priced = ["ISNUMBER({ranked_by})", "MIN({ranked_by_all})>0"]
    yield "above_cheapest", _only_if(priced, "{ranked_by}/MIN({ranked_by_all})-1")
    yield "standing", 'IF({rank}=1,"cheapest","")'


def _given(keys: Sequence[str], formula: str) -> str:
    return _only_if([f"ISNUMBER({{{key}}})" for key in keys], formula)


def _only_if(conditions: Sequence[str], formula: str) -> str:
    test = f"AND({','.join(conditions)})" if conditions[1:] else "".join(conditions)
    return f'IF({test},{formula},"")' if test else formula
