"""What a token costs on your hardware, at the speed you need, and whether to trust that figure.

The names in `__all__` are the public API. They load on first use, so that commands start quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from pertoken.errors import InputError, PertokenError

__version__ = "0.2.0"
__all__ = [
    "InputError",
    "PertokenError",
    "Prediction",
    "Row",
    "bench",
    "compare",
    "import_runs",
    "load_runs",
    "plan",
    "run",
    "to_dicts",
    "tune",
    "winner",
    "winners",
    "write_report",
]

if TYPE_CHECKING:
    from pertoken.api import (
        bench,
        compare,
        import_runs,
        load_runs,
        plan,
        run,
        to_dicts,
        tune,
        winner,
        winners,
        write_report,
    )
    from pertoken.planner.predict import Prediction
    from pertoken.results.row import Row
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'pertoken' has no attribute {name!r}")
        return getattr(import_module("pertoken.api"), name)

    def __dir__() -> list[str]:
        return __all__
