"""Starts an engine with a --config that its own command writes.

So the file needs no mount, and the command works as well in a container or a Compose file.
"""

from pertoken.engines.base import Engine
from pertoken.engines.launch import Launch

# $0 is the file, and $1 a format for printf. That is built in, so no command line gets the key.
_WRITE_AND_RUN = '(umask 077; mkdir -p "${0%/*}"; PRINT >"$0") && exec "${@:2}"'
# Without a key the file stays empty, since SGLang 0.5 refuses even an empty key in some modes.
_PRINT_WITH_KEY = '[ -z "$KEY" ] || printf "$1" "$KEY"'


def with_config(engine: Engine, launch: Launch, text: str, words: list[str]) -> list[str]:
    """`words`, with --config and a file that holds `text`, in which %s is the API key."""
    path = f"{launch.node.folder}/{engine.name}-{launch.port}.yaml"
    with_key = f"({_PRINT_WITH_KEY.replace('KEY', engine.key_variable)})"
    script = _WRITE_AND_RUN.replace("PRINT", with_key if engine.takes_key else 'printf "$1"')
    return ["bash", "-c", script, path, text, *words, "--config", path]
