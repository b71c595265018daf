"""`pertoken bench`: loads a server that is already up, with the flags of `vllm bench serve`."""

import sys

# The flags are read by argparse, as vLLM's are, and Typer only lists the command.
SETTINGS = {
    "context_settings": {"allow_extra_args": True, "ignore_unknown_options": True},
    "add_help_option": False,
}


def command() -> None:
    """Benchmark a running server. Takes the flags of `vllm bench serve`."""
    from pertoken.cli.bench.flags import parse

    flags = parse(sys.argv[2:])
    # httpx imports its own command line if it can, which takes longer than all the rest of it.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    from pertoken.cli.bench.run import run

    sys.exit(run(flags))
