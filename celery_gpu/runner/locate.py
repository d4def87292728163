"""How a runner, which starts without the user's code, gets the worker's app."""

import contextlib
import logging
import multiprocessing.spawn
import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import click
from celery.app.utils import find_app
from celery.utils import imports

from ..client.install import install
from ..compat.app import name_main_after
from ..errors import ConfigurationError
from ..models.registry import models
from .options import build_steps, own_options, send_preload_options

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AppLocation:
    name: str  # as given to -A, or "module:attribute"
    pickled: bytes  # for an app that no module holds, as in a test's fixture
    main: dict[str, Any]  # how to run `__main__` again, if the app or a model is declared there
    modules: list[str]
    changes: dict[str, bytes]  # settings, which may have been changed since the import
    options: dict[str, bytes]  # of the worker's command
    declared: Mapping[str, object] = field(default_factory=dict)  # after a reload: what must not have changed

    in_runner: ClassVar[bool] = False

    @classmethod
    def of(cls, app: Any, options: Mapping[str, Any]) -> AppLocation:
        if cls.in_runner:
            raise ConfigurationError(
                'Importing the app starts a worker. Put that under `if __name__ == "__main__":`, '
                "since each runner imports the app."
            )
        name, modules, main = _name_of(app), _declaring_modules(app), {}
        if "__main__" in (*modules, name.partition(":")[0]):
            script = sys.modules["__main__"]
            main = {"init_main_from_path": getattr(script, "__file__", None), "sys_argv": sys.argv}
            if script.__spec__:
                main["init_main_from_name"] = script.__spec__.name
        own = own_options(app, "preload", "worker") & options.keys()
        given = _pickled(options) if own else {}
        for option in sorted(own - given.keys()):
            logger.warning("The value of the option %s can't be pickled, so runners don't get it.", option)
        return cls(name, b"" if name else pickle.dumps(app), main, [], {}, given).updated(app)

    def updated(self, app: Any) -> AppLocation:
        """With what bootsteps have set, or `pool_restart` has imported, since."""
        # A setting that can't be pickled was set by the import itself.
        return replace(self, modules=_declaring_modules(app), changes=_pickled(app.conf.changes))

    def open(self, hostname: str) -> Any:
        """In the order in which the `celery` command goes about it."""
        AppLocation.in_runner = True
        if path := self.main.get("init_main_from_path"):
            name_main_after(path)
            multiprocessing.spawn.prepare(self.main)
        app = install(find_app(self.name) if self.name else pickle.loads(self.pickled))
        app.set_current()
        app.set_default()
        options = _unpickled(self.options)
        send_preload_options(app, options)
        for key, value in _unpickled(self.changes).items():
            app.conf[key] = value
        app.loader.init_worker()
        for module in self.modules:
            imports.import_from_cwd(module)
        build_steps(app, hostname, options)
        return app


def _declaring_modules(app: Any) -> list[str]:
    modules = [getattr(model.loader, "__module__", "") for model in models.values()]
    modules += [type(task).__module__ for task in app.tasks.values() if hasattr(task, "gpu")]
    return [module for module in dict.fromkeys(modules) if module in sys.modules]


def _pickled(values: Mapping[str, Any]) -> dict[str, bytes]:
    """Those that can be."""
    pickled = {}
    for key, value in values.items():
        with contextlib.suppress(Exception):
            pickled[key] = pickle.dumps(value)
    return pickled


def _unpickled(pickled: Mapping[str, bytes]) -> dict[str, Any]:
    values = {}
    for key, value in pickled.items():
        with contextlib.suppress(Exception):
            values[key] = pickle.loads(value)
    return values


def _name_of(app: Any) -> str:
    context = click.get_current_context(silent=True)
    if context and isinstance(given := context.find_root().params.get("app"), str):
        return given
    holders = [
        f"{name}:{attribute}"
        for name, module in list(sys.modules.items())
        if not name.startswith(("celery.", "__mp_main__"))
        for attribute, value in list(getattr(module, "__dict__", {}).items())
        if value is app
    ]
    return min(holders, key=lambda holder: holder.startswith("__main__"), default="")
