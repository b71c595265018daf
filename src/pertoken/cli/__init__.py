"""The command line: one thin module for each verb."""

import signal
import sys

from pertoken import redact
from pertoken.cli import streams
from pertoken.errors import PertokenError

VERBS = (
    *("init", "run", "tune", "bench", "report", "import", "compare", "plan"),
    *("serve", "export", "doctor", "sim"),
)
INTERRUPTED = 130
EXIT_STATUSES = {
    0: "The command did all that was asked.",
    1: (
        "It ran, but a run is invalid or missing, a gate failed, a fault was found, or output "
        "could not be written."
    ),
    2: "The input is wrong, and nothing was started.",
    INTERRUPTED: (
        "It was interrupted. No server is left running, and only the requests in flight are lost."
    ),
}


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    redact.remember(sys.argv)
    with streams.guarded() as lost_output:
        status = _status(sys.argv[1] if len(sys.argv) > 1 else None)
        sys.stdout.flush()
        if lost_output:
            _print_error(f"cannot write to standard output: {lost_output[0].strerror}")
    sys.exit(status or int(bool(lost_output)))


def _status(verb: str | None) -> int | str | None:
    try:
        _dispatch(verb)
    except SystemExit as ended:
        return ended.code
    except PertokenError as error:
        _print_error(error)
        return error.exit_status
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception:
        # Printed here, the traceback is scrubbed too.
        sys.excepthook(*sys.exc_info())
        return 1
    return 0


def _dispatch(verb: str | None) -> None:
    if verb == "bench":
        # It reads its own flags, and Typer's import would delay its first request.
        from pertoken.cli.bench import command

        command()
    else:
        from pertoken.cli.app import build_app

        build_app([verb] if verb in VERBS else VERBS)(prog_name="pertoken")


def _print_error(error: object) -> None:
    from pertoken.cli.output import print_error

    print_error(error)
