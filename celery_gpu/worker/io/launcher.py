"""Getting a runner quickly: from a fork server that has its libraries, and started ahead of need."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from ...devices.base import Device
from ...runner.imports import common_imports
from ...runner.locate import AppLocation
from ...runner.protocol import Boot
from .loop import Loop
from .processes import ForkServer, Runner
from .release import ReleaseWatch

logger = logging.getLogger(__name__)


class Launcher:
    """Keeps a `plain` fork server for first loads, and a `warm` one with what loads have imported."""

    def __init__(self, loop: Loop, boot: Boot, release: ReleaseWatch, on_ready: Callable[[], None]) -> None:
        self._loop, self._boot, self._release, self._on_ready = loop, boot, release, on_ready
        self._devices, self._settings = boot.devices, boot.settings
        self._required = list(boot.settings.preload_imports)
        # Every runner imports the app, and so whatever the app has imported here.
        self._always = common_imports() if boot.settings.learn_imports else []
        self._learnt: dict[str, None] = dict.fromkeys(self._always)
        self._warm_families: dict[str, set[str]] = {}  # and the packages that each imports
        self._servers: list[ForkServer] = []
        self._warm: ForkServer | None = None
        self._warming: ForkServer | None = None
        self._may_warm = True
        self._spares: dict[str, Runner] = {}
        self._plain = self._start(self._always)

    @property
    def ready(self) -> bool:
        return self._plain.ready

    def take(self, devices: Sequence[Device], family: str) -> Runner:
        server = self._plain
        if family in self._warm_families:
            # One that is still importing is nearer to done than a runner that has yet to begin.
            preloaded = bool(self._warm_families[family] & _packages(self._required))
            server = self._warm or (None if preloaded else self._warming) or self._plain
        if len(devices) == 1 and (spare := self._spares.pop(devices[0].label, None)) and spare.status is None:
            if spare.server is server:
                return spare
            spare.kill()
        return Runner(self._loop, server, replace(self._boot, devices=tuple(devices)), self._release.hear)

    def prepare(self, device: Device, family: str = "") -> None:
        """Start the next runner now, so that importing the app is no part of its load."""
        if self.ready:
            self._spares[device.label] = self.take([device], family)

    def drop_spares(self) -> None:
        while self._spares:
            self._spares.popitem()[1].kill()

    def relocate(self, app: AppLocation) -> None:
        self._boot = replace(self._boot, app=app)
        self.drop_spares()

    def renew(self) -> None:
        """Start again from the files, since what the fork servers hold may be of another release."""
        self.drop_spares()
        self._warm = self._warming = None
        for server in self._servers:
            server.retire()
        self._plain = self._start(self._always)
        self._warm_up()

    def learn(self, imports: Mapping[str, Sequence[str]]) -> None:
        """What each family's loads import. With an empty list, it must do its own importing."""
        for family, names in imports.items():
            if names and self._settings.learn_imports and self._may_warm:
                self._warm_families[family] = _packages(names)
                self._learnt |= dict.fromkeys(names)
            else:
                self._warm_families.pop(family, None)
        self._warm_up()

    def _warm_up(self) -> None:
        if (
            self._may_warm
            and not self._warming
            and not (self._warm or self._plain).imports.issuperset(self._learnt)
        ):
            self._warming = self._start(list(self._learnt))

    def _start(self, optional: list[str]) -> ForkServer:
        interpreter, env = self._release.interpreter, self._devices[0].env
        server = ForkServer(self._loop, interpreter, env, self._changed, self._required, optional)
        self._servers = [*(each for each in self._servers if not each.ended), server]
        return server

    def _changed(self, server: ForkServer) -> None:
        if server.ended:
            self._replace(server)
        elif server is self._plain:
            for device in self._devices:
                self.prepare(device)
            self._on_ready()
        elif server is self._warming:
            old, self._warm, self._warming = self._warm, server, None
            for device in self._devices:
                self.prepare(device, next(iter(self._warm_families), ""))
            if old:
                old.retire()
            self._warm_up()

    def _replace(self, server: ForkServer) -> None:
        if server is self._warm:
            self._warm = None
        elif server is self._warming:
            self._warming, self._may_warm = None, False
            logger.warning(
                "The models' libraries can't be imported ahead of time, so each load imports its own."
            )
        elif server is self._plain:
            if not server.ready:
                if not server.imports:
                    raise RuntimeError("The process that starts runners has failed; its error is above.")
                logger.warning("Libraries can't be preloaded (see above), so each runner imports its own.")
                self._required, self._always, self._may_warm = [], [], False
            self._plain = self._start(self._always)

    def close(self) -> None:
        for server in self._servers:
            server.close()


def _packages(modules: Iterable[str]) -> set[str]:
    return {name.partition(".")[0] for name in modules}
