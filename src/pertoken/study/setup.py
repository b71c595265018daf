"""A deployment's set-up: what can change its results, although the trial does not state it."""

from collections.abc import Mapping, Sequence

from pertoken import store
from pertoken.records.run import Run
from pertoken.spec.host import Host

# The keys of a run's `setup`, and what a message calls them. The agent finds the last five.
FACTS = {
    "address": "the host's address",
    "env": "the host's env",
    "container_args": "the host's container_args",
    "nginx_image": "the host's nginx_image",
    "slurm": "the host's Slurm settings",
    "engine_version": "the engine's version",
    "engine_build": "the engine's program",
    "image": "the engine's image",
    "image_digest": "the engine's image",
    "model_files": "the model's files",
}


def host_facts(host: Host) -> dict[str, str]:
    """The host's settings, hashed so that a stored run tells nobody how to reach the host."""
    return {name: store.settings_hash(value) for name, value in host.measured_settings.items()}


def changes(runs: Sequence[Run], facts: Mapping[str, str]) -> list[str]:
    """What has changed since these runs were measured, among the facts that both sides know."""
    changed = {
        name
        for run in runs
        for name, then in _recorded(run).items()
        if then and facts.get(name, then) != then
    }
    return list(dict.fromkeys(text for name, text in FACTS.items() if name in changed))


def _recorded(run: Run) -> dict[str, str | None]:
    """An image is pulled after its set-up is read, and the first release stored no set-up."""
    version = None if run.setup else (run.engine.version or "").partition("+")[0]
    return {"engine_version": version, "image_digest": run.engine.image_digest} | run.setup
