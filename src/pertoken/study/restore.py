"""Rebuilds a stored run's deployment as production should start it, and says what differs."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from pertoken import engines, hub
from pertoken.deploy import containers, drivers, mounts, portable
from pertoken.deploy.placement import CPU, UNKNOWN_GPU, Devices
from pertoken.engines import production
from pertoken.errors import InputError
from pertoken.records.machine import Gpu
from pertoken.records.node import Mount, Node, container_env
from pertoken.records.run import Run
from pertoken.spec.deployment import Deployment, KvStore
from pertoken.spec.host import Host
from pertoken.study import setup

# A study downloads the model before it starts the engine. Here the start includes the download.
_DOWNLOAD_TIME = 1800
_FILE_NAME = re.compile(r"(/|\.\.?/|~/).+|.*\.(jinja2?|ya?ml|json|py|gguf|pem|crt|txt)")


class Overrides(NamedTuple):
    """What the user sets in place of the measured value."""

    model: str | None = None
    image: str | None = None
    max_model_len: int | None = None


class Restored:
    """One copy of a run's deployment. `notes` says how it differs from what was measured."""

    def __init__(self, run: Run, overrides: Overrides) -> None:
        if run.source == "imported" or not (run.commands and run.machines and run.used_gpus):
            raise InputError(
                f"pertoken did not start the servers of {run.id}, so it knows neither their image "
                "nor their flags; measure that set-up with `pertoken run`, and export the result"
            )
        self._run, self._command = run, production.replica_command(run)
        self.notes: list[str] = []
        self.node, self.devices = Node(machine=run.machines[0]), _devices(run)
        self.deployment = self._as_started()
        self._use_real_weights()
        self._set_model(overrides.model)
        self._set_length(overrides.max_model_len)
        self._set_image(overrides.image)
        self._find_files()
        self.notes += self._other_notes()

    def _as_started(self) -> Deployment:
        run, deployment = self._run, engines.real(self._run.trial.deployment)
        deployment = production.with_fitted_flags(engines.of(deployment), self._command)
        env = deployment.env
        if run.trial.runtime == "process":
            env = container_env(Host(env=env))
        if left_out := [name for name in deployment.env if name not in env]:
            self.notes.append(f"Left out of env, since the image has its own: {_and(left_out)}.")
        if deployment.balancer == "direct" and deployment.replicas != 1:
            self.notes.append("It was measured with balancer: direct, and now has a balancer.")
        limit = deployment.start_limit + _DOWNLOAD_TIME
        deployment = replace(deployment, env=env, balancer="nginx", start_limit=limit)
        return portable.with_distinct_secrets(deployment)

    def _use_real_weights(self) -> None:
        if (real := production.with_real_weights(self.deployment)) != self.deployment:
            self.deployment = real
            self.notes.append(
                "Warning: it was measured with random weights. --load-format dummy is left out, so "
                "it needs the real weights, and nothing has checked their answers."
            )
        if setting := production.forced_setting(real):
            raise InputError(
                f"{self._run.id} was measured with {setting}, which makes the model's answers "
                "wrong; measure it without that setting"
            )

    def _set_model(self, given: str | None) -> None:
        engine, model = engines.of(self.deployment), self.deployment.model
        if given and not given.startswith("/") and (path := hub.local_path(given)):
            if hub.is_hub_name(given):
                self.notes.append(
                    f"Warning: {given} is taken from the hub. For the local one, write ./{given}"
                )
            else:
                given = str(path.absolute())
        if given is not None and given != model:
            self.notes.append(f"Warning: it serves {given}, but the run is of {model}.")
            self.deployment = replace(self.deployment, model=given)
        elif file := production.gguf_file(engine, self._command):
            # The files of the hub's cache are links to other places in it.
            cache, inside, _ = file.partition("/models--")
            own = (Mount(cache),) if inside else ()
            self.node = replace(self.node, model_path=file, mounts=own)
        elif self._run.model.revision:
            self.deployment = production.with_revision(engine, self._run.model.revision)
        elif engine.repository and not (given or model.startswith("/")):
            # Whoever owns that name on the hub would supply the weights.
            raise InputError(
                f"{model} was a folder on the measured host, and not a model of the hub; name "
                "the real model's hub name or absolute path with --model"
            )

    def _set_length(self, given: int | None) -> None:
        stated, started = self.deployment.max_model_len, self._run.engine.max_model_len
        if given and not (stated or engines.of(self.deployment).takes_length):
            raise InputError("--max-model-len cannot be set, because the run's own flags decide it")
        if given and given != (stated or started):
            self.notes.append(
                f"Warning: max_model_len is {given:,}, which was not measured. Check that it fits."
            )
        elif started and not (stated or given):
            self.notes.append(
                f"Warning: max_model_len is {started:,}, which pertoken chose for the benchmark. "
                "Longer requests will be refused; --max-model-len N sets another."
            )
        self.deployment = replace(self.deployment, max_model_len=given or stated or started)

    def _set_image(self, given: str | None) -> None:
        run, pinned = self._run, drivers.with_image(self.deployment, self.node)
        engine = engines.of(pinned)
        is_real = run.source == "measured"
        if given is not None:
            if not re.fullmatch(r"\w[\w.:/@-]*", given, re.ASCII):
                raise InputError(f'"{given}" is not the name of an image')
            image, pinned = given, self.deployment
        elif is_real and run.trial.runtime != "process":
            image = self._by_digest(run.setup.get("image") or engine.image)
        elif not (engine.images or pinned.image):
            raise InputError(f"{engine.display_name} has no official image; name one with --image")
        elif is_real and not self.deployment.image:
            version, for_cpu = run.engine.version, not any(self.devices)
            image, matches = production.official_image(engine, version, for_cpu=for_cpu)
            which = "the official image of that version" if matches else "pertoken's pinned image"
            self.notes.append(
                f"It was measured as a process, with {engine.title} {version or '(no version)'}. "
                f"{image} is {which}, and was not pulled or measured; --image names another."
            )
        else:
            image = engine.image
            self.notes.append(f"The image {image} was not measured.")
        self.deployment = replace(pinned, image=image)

    def _by_digest(self, image: str) -> str:
        repository, _, digest = (self._run.engine.image_digest or "").partition("@")
        if not digest or repository.startswith("localhost/"):
            self.notes.append(
                f"Warning: the run has no registry's digest for {image}, so its tag is used. If "
                "it was built on the measured host, push it, and name it with --image."
            )
            return image
        # The tag stays for the reader. A digest holds only in the repository that it came from.
        tagged = image.partition("@")[0]
        own, other = sorted((f"/{re.sub(r':[^/]*$', '', tagged)}", f"/{repository}"), key=len)
        return f"{tagged if other.endswith(own) else repository}@{digest}"

    def _find_files(self) -> None:
        engine, own, model = engines.of(self.deployment), self.node.mounts, self.deployment.model
        path = self.node.model_path or (None if hub.is_hub_name(model) else model)
        node = mounts.with_mounts(replace(self.node, model_path=path), engine, Path.cwd())
        self.node = replace(node, mounts=(*own, *node.mounts))
        if needed := list(filter(None, (path, *node.named_paths.values()))):
            self.notes.append(f"Every machine that runs it needs {_and(needed)}.")
        words = (*containers.users_words(engine, node), *self.deployment.env.values())
        named = (part for word in words for part in containers.parts(word))
        known = {*node.named_paths, *(mount.path for mount in node.mounts)}
        if missing := [part for part in named if _FILE_NAME.fullmatch(part) and part not in known]:
            self.notes.append(
                f"Warning: args or env name {_and(missing)}, which could not be mounted from this "
                "machine. Add a volume for each file that the image lacks."
            )

    def _other_notes(self) -> Iterator[str]:
        run, deployment, engine = self._run, self.deployment, engines.of(self.deployment)
        plain = setup.host_facts(Host())
        for key in ("env", "container_args", "nginx_image"):
            if run.setup.get(key, plain[key]) != plain[key]:
                yield f"Warning: a run does not store {setup.FACTS[key]}; copy it from the study."
        if run.engine.ignores_key or not engine.takes_key:
            yield f"Warning: {engine.display_name} checks no API key, so it will answer anyone."
        if deployment.routing == "session":
            yield "Clients must send the header X-Pertoken-Session for NGINX to route by session."
        if isinstance(store := deployment.kv_cache, KvStore):
            limit = ", and nothing limits its size" if store.folder else ""
            yield f"Every replica must reach the KV store at {store.folder or store.redis}{limit}."
        if deployment.uses_lmcache and run.trial.runtime == "process":
            yield "The image must hold LMCache."


def _devices(run: Run) -> Devices:
    """The GPUs that it used, numbered from 0 on each node."""
    (used, *others), nodes = run.used_gpus, len(run.machines)
    if others:
        raise InputError(f"{run.id} used several kinds of GPU, which cannot be exported together")
    if used.kind == CPU:
        return [()] * (used.count or 1)
    count, size = used.count or 1, run.trial.deployment.gpus_per_replica
    gpus = [gpu for machine in run.machines for gpu in machine.gpus if gpu.kind == used.kind]
    each = len(gpus) // nodes
    if len(gpus) < count:
        gpus = [Gpu(id=str(at), name=used.kind or UNKNOWN_GPU) for at in range(count)]
        each = max(count, sum(kind.count or 0 for kind in run.trial.gpus)) // nodes
    # A node holds whole replicas, or else an equal part of one.
    if each >= size:
        each -= each % size
    else:
        each = max(part for part in range(1, max(each, 1) + 1) if size % part == 0)
    gpus = [replace(gpu, index=at % each) for at, gpu in enumerate(gpus[:count])]
    return [tuple(gpus[at : at + each]) for at in range(0, count, each)]


def _and(names: list[str]) -> str:
    return " and ".join(dict.fromkeys(names))
