"""A sized fleet in sentences, for rankings and for plans."""

import math
from collections.abc import Iterator, Sequence

from pertoken.results import names, slo
from pertoken.results.cost import gpu_label, sustained_rate
from pertoken.results.fleet import Copy, Sizing
from pertoken.results.row import Row, is_paced
from pertoken.spec.traffic import Traffic
from pertoken.units import counted, monthly_text, number_text, usd_text

# A log's mean lengths may differ from the workload's by this factor without a caveat.
_SIMILAR_LENGTHS = 1.1
# A smaller copy is suggested if this share of the replicas would serve the traffic.
_FEWER_REPLICAS = 0.9


def answer(row: Row) -> str:
    """Like "21 H200 GPUs, $31,600 a month; the API would cost $29,100." The row is sized."""
    usd, api = row.usd_per_month, row.api_usd_per_month
    bill = "with no price" if usd is None else f"{monthly_text(usd)} a month"
    theirs = "" if api is None else f"; the API would cost {monthly_text(api)}"
    return f"{hardware(row)}, {bill}{row.marks_text}{theirs}."


def hardware(row: Row) -> str:
    """Like "21 H200 GPUs", or "3 servers" where no GPUs can be counted."""
    if row.hosted:
        return names.api_name(row)
    if not (row.gpus_needed and row.gpu) or row.gpu == "cpu":
        return counted(row.copies_needed or 0, "server")
    kinds = " and ".join(gpu_label(kind) for kind in row.gpu.split("+"))
    return counted(row.gpus_needed, f"{kinds} GPU")


def traffic_text(traffic: Traffic) -> str:
    """Like "40 requests a second at peak, and 18 on average"."""
    peak, mean = _rate(traffic.peak), _rate(traffic.mean)
    rates = f"{peak} request{'s' * (peak != '1')} a second"
    return f"{rates} at all hours" if peak == mean else f"{rates} at peak, and {mean} on average"


def derivation(row: Row, name: str, sizing: Sizing, limits: slo.Slo) -> str:
    """How the count follows from the traffic. `name` is the set-up's."""
    if row.hosted:
        return (
            f"That is {name}, which is paid per token. It served {_rate(sustained_rate(row) or 0)} "
            f"requests a second{slo.within(limits)}. The traffic is {traffic_text(sizing.traffic)}."
        )
    copies = row.copies_needed or 0
    which = f"1 copy of {name}, which" if copies == 1 else f"{copies:,} copies of {name}. Each"
    return (
        f"That is {which} serves {_rate(sustained_rate(row) or 0)} requests a second"
        f"{slo.within(limits)}. The traffic is {traffic_text(sizing.traffic)}, and the fleet has "
        f"at least {sizing.headroom * 100:g}% of headroom."
    )


def against_api(row: Row) -> Iterator[str]:
    """Which is cheaper, and the traffic at which that turns."""
    usd, api, turn = row.usd_per_month, row.api_usd_per_month, row.break_even_peak_rate
    if usd is None or api is None:
        return
    cheaper, gap = "The API" if api < usd else "The fleet", monthly_text(abs(usd - api))
    now = "Both cost the same" if abs(usd - api) < 0.005 else f"{cheaper} saves {gap} a month"
    if turn is None:
        yield f"{now}. This fleet does not beat the API at any traffic of this shape."
    else:
        yield (
            f"{now}. The fleet is cheaper at every peak above {_rate(turn)} requests a second, "
            "if the traffic keeps its shape."
        )


def ties(rivals: Sequence[tuple[str, Row]]) -> Iterator[str]:
    """Name the first of the set-ups that tie with the winner."""
    if rivals:
        (name, row), rest = rivals[0], len(rivals) - 1
        fleet = f"{hardware(row)}, {monthly_text(row.usd_per_month or 0)} a month"
        yield f"Within the uncertainty of the rates, it ties with {name} ({fleet})" + (
            f" and {counted(rest, 'other')}." if rest else "."
        )


def usage(row: Row, sizing: Sizing) -> Iterator[str]:
    """How busy the fleet is, what its tokens cost, and what scaling it would save."""
    busy = f"The fleet is {row.fleet_utilization or 0:.0%} busy"
    if (usd := getattr(row, f"served_{row.ranked_key}")) is None:
        yield f"{busy}."
        return
    yield f"{busy}, so a million {row.ranked_tokens} tokens served cost {usd_text(usd)}."
    scaled = row.scaled_usd_per_month
    if scaled is not None and not math.isclose(scaled, row.usd_per_month or 0):
        assumed = "" if sizing.traffic.hourly else ", if each hour is at the peak or idle"
        yield f"Scaled by the hour, it would cost {monthly_text(scaled)} a month{assumed}."


def caveats(row: Row, sizing: Sizing, limits: slo.Slo) -> Iterator[str]:
    """What makes a run a doubtful basis for this traffic, whatever the prices are."""
    yield from rate_caveats(row)
    if not (limits or row.hosted):
        yield "No SLO was set, so the fleet is sized for throughput, whatever the latency."
    yield from _other_lengths(row, sizing.traffic)
    yield from _spare_replicas(row, sizing)
    if row.utilization and row.utilization < 1:
        yield "The monthly bill ignores `utilization`, since the traffic decides how busy it is."


def rate_caveats(row: Row) -> Iterator[str]:
    """Only a steady search for a Poisson rate finds what a copy sustains."""
    if row.hosted:
        yield "Check that your quota covers the peak, and measure its latency at that rate."
        return
    planned = row.source == "predicted"
    remedy = "Give no load, to find" if planned else "With an SLO, `load: auto` finds"
    if not is_paced(row):
        load = "one burst" if row.burst else "a closed loop"
        yield (
            f"Its rate comes from {load}, not from random arrivals, so real traffic may need more "
            f"copies. {remedy} the highest rate that holds."
        )
    elif not row.search:
        yield (
            "Its rate comes from a fixed load, so a copy may sustain more. "
            f"{remedy} the highest rate that holds."
        )
    if row.basis != "steady":
        yield "That load was not in steady state, so its rate may not hold."


def _other_lengths(row: Row, traffic: Traffic) -> Iterator[str]:
    sides = (
        ("input", traffic.input_tokens, row.mean_input_tokens),
        ("output", traffic.output_tokens, row.mean_output_tokens),
    )
    known = [(side, logged, own) for side, logged, own in sides if logged and own]
    if any(max(logged / own, own / logged) > _SIMILAR_LENGTHS for _, logged, own in known):
        theirs = " and ".join(f"{logged:,.0f} {side}" for side, logged, _ in known)
        ours = " and ".join(f"{own:,.0f}" for *_, own in known)
        planned = row.source == "predicted"
        remedy = "Give no lengths, to plan for it" if planned else "Use the log as the workload"
        yield (
            f"The log's requests average {theirs} tokens, but the fleet and the API are priced "
            f"for this workload's {ours}. {remedy}."
        )


def _spare_replicas(row: Row, sizing: Sizing) -> Iterator[str]:
    """A fleet grows by whole copies, which is wasteful if it is small and a copy is large."""
    each, rate = row.replicas or 1, sustained_rate(row)
    if not rate or each == 1 or (row.gpus_used or 0) < each:
        return
    have = each * (row.copies_needed or 0)
    needed = sizing.copies(Copy(rate=rate / each))
    if needed <= _FEWER_REPLICAS * have:
        yield (
            f"About {needed:,} of its {have:,} replicas would be enough. If you can rent fewer "
            "GPUs than a whole copy has, measure that set-up too."
        )


def _rate(rate: float) -> str:
    text = number_text(rate)
    return text.rstrip("0").rstrip(".") if "." in text else text
