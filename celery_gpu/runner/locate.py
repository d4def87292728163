"""How a runner, which starts without the user's code, gets the worker's app."""

import contextlib
import multiprocessing.spawn
import pickle
import sys
from dataclasses import dataclass
from typing import Any, ClassVar

import click
from celery.app.utils import find_app
from celery.utils import imports

from ..client.install import install
from ..compat.app import name_main_after
from ..errors import ConfigurationError
from ..models.model import models


@dataclass(frozen=True)
class AppLocation:
    name: str  # as given to -A, or "module:attribute"
    pickled: bytes  # for an app that no module holds, as in a test's fixture
    main: dict[str, Any]  # how to run `__main__` again, if the app or a model is declared there
    modules: list[str]
    changes: dict[str, bytes]  # settings, which may have been changed since the import

    in_runner: ClassVar[bool] = False

    @classmethod
    def of(cls, app: Any) -> AppLocation:
        if cls.in_runner:
            raise ConfigurationError(
                'Importing the app starts a worker. Put that under `if __name__ == "__main__":`, '
                "since each runner imports the app."
            )
        name = _name_of(app)
        modules = [getattr(model.loader, "__module__", "") for model in models.values()]
        modules += [type(task).__module__ for task in app.tasks.values() if hasattr(task, "gpu")]
        changes = {}
        for key, value in app.conf.changes.items():
            with contextlib.suppress(Exception):  # one that can't be pickled was set by the import itself
                changes[key] = pickle.dumps(value)
        main = {}
        if "__main__" in (*modules, name.partition(":")[0]):
            script = sys.modules["__main__"]
            main = {"init_main_from_path": getattr(script, "__file__", None), "sys_argv": sys.argv}
            if script.__spec__:
                main["init_main_from_name"] = script.__spec__.name
        importable = [module for module in dict.fromkeys(modules) if module in sys.modules]
        return cls(name, b"" if name else pickle.dumps(app), main, importable, changes)

    def open(self) -> Any:
        AppLocation.in_runner = True
        if path := self.main.get("init_main_from_path"):
            name_main_after(path)
            multiprocessing.spawn.prepare(self.main)
        app = install(find_app(self.name) if self.name else pickle.loads(self.pickled))
        app.set_current()
        app.set_default()
        for key, value in self.changes.items():
            with contextlib.suppress(Exception):
                app.conf[key] = pickle.loads(value)
        app.loader.init_worker()
        for module in self.modules:
            imports.import_from_cwd(module)
        return app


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
