import json
from pathlib import Path

import msgspec
import pytest
from pytest import approx  # noqa: PT013

from pertoken.results.fleet import Copy, Sizing

VECTORS = json.loads((Path(__file__).parents[1] / "data/fleet-vectors.json").read_text("utf-8"))


@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["name"])
def test_the_figures_are_those_worked_out_by_hand(vector):
    sizing, copy = msgspec.convert(vector, Sizing), msgspec.convert(vector["copy"], Copy)
    assert sizing.figures(copy) == approx(vector["expected"])
