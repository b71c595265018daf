"""The images that deployments need on this node: pulled, and tried before any model is fetched."""

from functools import cache
from pathlib import Path

from pertoken.agent.channel import Channel
from pertoken.deploy import drivers, images
from pertoken.deploy.containers import NGINX_IMAGE, Container
from pertoken.deploy.kv_store import InContainer
from pertoken.engines.base import Engine
from pertoken.errors import PertokenError, ServerError
from pertoken.records.machine import Gpu
from pertoken.records.node import Mount, Node


class NodeImages:
    """It does nothing on a node that runs engines as processes."""

    def __init__(self, node: Node, channel: Channel) -> None:
        self._node, self._runtime, self._channel = node, node.runtime, channel
        # Most of a study's deployments have the same image.
        self._check_gpus, self._has_program = cache(images.check_gpus), cache(images.has_program)

    def fetch(self, engine: Engine) -> str | None:
        """Pull the images, and make the folders to mount. Returns the engine's image's digest."""
        if (runtime := self._runtime) is None:
            return None

        def fetch(image: str) -> str:
            return images.fetch(runtime.name, image, self._channel.progress, self._channel.stop)

        Path(self._node.hub_cache).mkdir(parents=True, exist_ok=True)
        for name in engine.compile_caches.values():
            folder = Path(self._node.compile_cache, name)
            folder.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
            folder.mkdir(parents=True, exist_ok=True)
        if engine.deployment.balancer == "nginx" and (engine.deployment.replicas or 1) > 1:
            fetch(runtime.nginx_image or NGINX_IMAGE)
        return None if engine.simulated else fetch(self._image(engine))

    def problem(self, engine: Engine, gpus: tuple[Gpu, ...]) -> str:
        """Why the engine could not start in its image, or ""."""
        try:
            if self.fetch(engine):
                self._try(engine, gpus)
        except PertokenError as error:
            return str(error)
        return ""

    def runner(self, engine: Engine) -> InContainer | None:
        if (runtime := self._runtime) is None or engine.simulated:
            return None
        image = self._image(engine)
        return lambda folder, command: images.run_once(
            runtime, Container(image, command, mounts=(Mount(str(folder), writable=True),))
        )

    def _try(self, engine: Engine, gpus: tuple[Gpu, ...]) -> None:
        assert self._runtime
        runtime, image, stop = self._runtime, self._image(engine), self._channel.stop
        self._channel.progress(f"checking {image}")
        if gpus:
            if engine.deployment.image and (cuda := images.cuda_release(runtime.name, image)):
                drivers.check_own_image(image, cuda, self._node.machine)
            self._check_gpus(runtime, image, gpus, stop)
        needs_lmcache = engine.deployment.uses_lmcache
        if needs_lmcache and not self._has_program(runtime, image, "lmcache", stop):
            raise ServerError(
                f"kv_cache: {engine.deployment.kv_tier} needs LMCache, and {image} does not have "
                "it; name an image that does with image:, or set kv_connector: vllm"
            )

    def _image(self, engine: Engine) -> str:
        return drivers.image_for(engine, self._node)
