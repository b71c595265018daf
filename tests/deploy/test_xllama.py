"""The server of the `cpu` extra stands in for llama-server, so it takes what pertoken passes."""

import pytest

from pertoken.deploy.xllama import flag_parser
from pertoken.engines.llama_cpp import LlamaCpp

REQUIRED = "--model m --alias m --host 127.0.0.1 --port 1 --ctx-size 64 --parallel 1 --threads 1"


@pytest.mark.parametrize("tuned", LlamaCpp.tunables.values(), ids=lambda tuned: tuned.name)
def test_it_takes_every_flag_that_tune_tries(tuned):
    for value in tuned.values:
        asked = flag_parser().parse_args([*REQUIRED.split(), tuned.name, value])
        assert str(vars(asked)[tuned.name.strip("-").replace("-", "_")]) == value
