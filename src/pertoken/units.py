"""How amounts of money, lengths of time and other numbers are written, wherever they are shown."""

import math

UNKNOWN = "–"


def number_text(value: float | None) -> str:
    """Three significant digits, or every digit before the decimal point if there are more."""
    if value is None:
        return UNKNOWN
    if isinstance(value, int) or value == 0:
        return f"{value:,.0f}"
    decimals = 2 - math.floor(math.log10(abs(float(f"{value:.3g}"))))
    return f"{value:,.{max(decimals, 0)}f}"


def usd_text(usd: float) -> str:
    """Cents, or three significant digits for an amount under a dollar."""
    decimals = max(2, 2 - math.floor(math.log10(usd))) if usd > 0 else 0
    return f"${usd:,.{decimals}f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def monthly_text(usd: float) -> str:
    """A monthly bill: whole dollars, or cents for an amount under $100."""
    return f"${usd:,.0f}" if usd >= 99.995 else f"${usd:.2f}"


def time_text(seconds: float) -> str:
    """A latency or another measured time, like "364 ms" or "1.98 s"."""
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def duration_text(seconds: float) -> str:
    """How long a job takes, like "45 s" or "1 h 20 min"."""
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
