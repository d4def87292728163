"""A worker whose files are replaced runs one release, or says so and takes no more GPU tasks."""

import math
import os
import shutil

import pytest
from celery import Celery

import celery_gpu
from celery_gpu.testing import wait_until
from celery_gpu.worker.io.release import Release

from ..support import LANES, get, is_alive
from .asking import worker_status

pytestmark = pytest.mark.slow

APP = """
import os, sys
{path}
import celery_gpu
from celery import Celery
from celery.worker.control import inspect_command

app = celery_gpu.install(Celery("shop", include=["shop_tasks"]))
app.conf.worker_pool_restarts = True

@inspect_command()
def watched(panel):
    return [os.path.basename(each) for each in list(panel.consumer.controller.gpu._release._release.files)]
"""
TASKS = """
{top}
import importlib, os, sys, tempfile
from celery_gpu import gpu_model, gpu_task

def load(device):
    import shop_library.nets, shop_loader
    with tempfile.TemporaryDirectory() as cache:
        for folder in (cache, os.path.dirname(__file__)):
            sys.path.insert(0, folder)
            with open(f"{{folder}}/{{(name := f'kernel_{{os.getpid()}}_{{len(folder)}}')}}.py", "w"):
                importlib.invalidate_caches()
            importlib.import_module(name)
    return [shop_loader.RELEASE, shop_library.nets.RELEASE]

for name in ("first", "second"):
    gpu_model(name=name, vram="{vram}")(load)

@gpu_task(name="shop.which", model="first")
def which(model):
    return ["{release}", *model]
"""
OLD = ["old"] * 3


class Shop:
    """An app in `current`, and a library in its environment."""

    def __init__(self, launch, root, path=""):
        self.root, self.current = root, root / "current"
        self.write("one", "old", path=path)
        self.install("old")
        self.current.symlink_to("one")
        self.setup = launch("shop_app.app", workers=0)
        self.setup.cluster.app_name = "shop_app"
        known = self.setup.environ()["PYTHONPATH"]
        folders = os.pathsep.join([str(self.current), str(root / "site-packages"), known])
        env = {"PYTHONPATH": folders, "PYTHONDONTWRITEBYTECODE": "1"}
        self.worker = self.setup.cluster.start_worker(*LANES, env=env)
        self.app = celery_gpu.install(Celery("shop", set_as_current=False))

    def write(self, folder, release, *, path="", top="", vram="1GB"):
        (folder := self.root / folder).mkdir(exist_ok=True)
        (folder / "shop_app.py").write_text(APP.format(path=path))
        (folder / "shop_tasks.py").write_text(TASKS.format(release=release, top=top, vram=vram))
        (folder / "shop_loader.py").write_text(f"RELEASE = {release!r}")

    def install(self, release):
        shutil.rmtree(library := self.root / "site-packages/shop_library", ignore_errors=True)
        library.mkdir(parents=True)
        (library / "__init__.py").write_text("")
        (library / "nets.py").write_text(f"RELEASE = {release!r}")

    def switch(self, folder):
        (self.root / "next").symlink_to(folder)
        (self.root / "next").replace(self.current)

    def send(self, model="first", task="shop.which"):
        return self.app.send_task(task, queue=f"batch.{model}")

    def command(self, *arguments):
        return " ".join(self.setup.celery(*arguments, env={"PYTHONPATH": self.path}).stdout.split())

    @property
    def path(self):
        return os.pathsep.join([str(self.current), self.setup.environ()["PYTHONPATH"]])

    @property
    def status(self):
        return worker_status(self.app)

    @property
    def watched(self):
        """The names of the files that the worker has read, so that it would notice a change."""
        [reply] = self.app.control.broadcast("watched", reply=True, limit=1, timeout=30)
        return set(reply[self.worker.name])

    def restart_pool(self, **arguments):
        runners = [model["pid"] for model in self.status["devices"][0]["models"] if model["pid"]]
        [reply] = self.app.control.broadcast("pool_restart", arguments, reply=True, limit=1, timeout=30)
        assert reply == {self.worker.name: {"ok": "reload started"}}
        wait_until(lambda: not any(map(is_alive, runners)))  # the reply waits for a second at most

    def assert_outdated(self, cause, *waiting):
        assert cause in wait_until(lambda: self.status["outdated"])
        wait_until(lambda: not self.status["devices"][0]["models"])
        assert cause in self.worker.log
        assert [each.state for each in waiting] == ["PENDING"] * len(waiting)


@pytest.fixture
def shop(launch, tmp_path):
    shop = Shop(launch, tmp_path)
    assert get(shop.send()) == OLD
    wait_until(lambda: shop.watched >= {"shop_loader.py", "nets.py"})  # what the loader imported
    return shop


def test_code_replaced_in_place_stops_the_worker_until_it_is_put_back(shop):
    shop.write("one", "new")
    waiting = shop.send("second")
    shop.assert_outdated("has changed since it was imported", waiting)
    assert "The worker is outdated" in shop.command("gpu", "status")
    assert "The worker is outdated" in shop.command("gpu", "why", waiting.id)
    [reply] = shop.app.control.broadcast("gpu_resume", reply=True, limit=1, timeout=30)
    assert "Restart it" in reply[shop.worker.name]["error"]
    shop.restart_pool()
    shop.assert_outdated("has changed since it was imported", waiting)
    shop.write("one", "old")
    assert get(waiting) == OLD
    assert not shop.status["outdated"]


@pytest.mark.parametrize("code", ["RELEASE = 'new'", "half a fi", "import os; os.abort()"])
def test_a_load_of_other_code_costs_its_task_nothing(shop, code):
    (shop.current / "shop_loader.py").write_text(code)
    waiting = shop.send("second")
    shop.assert_outdated("shop_loader.py has changed", waiting)
    assert shop.status["counts"]["crashes"] == 0
    shop.write("one", "old")
    assert get(waiting) == OLD


def test_a_library_that_only_loaders_import_is_upgraded_and_then_reloaded(shop):
    shop.install("new")
    waiting = shop.send("second")
    shop.assert_outdated("shop_library/nets.py has changed", waiting)
    shop.restart_pool(reload=True)
    assert get(waiting) == get(shop.send()) == ["old", "old", "new"]


def test_a_module_of_a_known_package_is_watched_however_late_it_was_written(tmp_path, monkeypatch):
    (package := tmp_path / "late_shop").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    (release := Release()).add_own()
    for name, loading_since in (("__init__", math.inf), ("extra", 0)):
        (file := package / f"{name}.py").write_text("first = 1")
        release.add(f"late_shop.{name}".removesuffix(".__init__"), str(file), loading_since)
    file.write_text("second = 2")
    release.look(thorough=False)
    assert list(release.differing) == [str(file)]


def test_files_that_are_touched_written_again_or_generated_stop_nothing(shop):
    for file in shop.current.glob("kernel_*"):
        file.unlink()
    os.utime(shop.current / "shop_app.py")
    shop.write("one", "old")
    shop.install("old")
    assert get(shop.send("second")) == OLD
    assert "outdated" not in shop.worker.log
    assert shop.status["counts"]["evictions"] == 0


def test_a_switched_symlink_leaves_the_worker_on_its_release_while_that_exists(shop):
    shop.write("two", "new")
    shop.switch("two")
    shop.restart_pool()
    assert get(shop.send()) == get(shop.send("second")) == OLD
    shutil.rmtree(shop.root / "one")
    shop.assert_outdated("has gone since it was imported")
    shop.restart_pool(reload=True)
    assert get(shop.send()) == ["new", "new", "old"]


def test_an_app_that_imports_through_the_symlink_itself_is_stopped(launch, tmp_path):
    path = f"sys.path.insert(0, {str(tmp_path / 'current')!r})"
    shop = Shop(launch, tmp_path, path)
    assert get(shop.send()) == OLD
    shop.write("two", "new", path=path)
    shop.switch("two")
    shop.assert_outdated("has changed since it was imported", shop.send("second"))


def test_a_reload_brings_in_edited_code_and_new_tasks(shop):
    early = shop.send(task="shop.added")
    shop.worker.wait_for_log("shop.added")
    added = "from celery_gpu import gpu_task\n"
    added += "@gpu_task(name='shop.added', model='first')\ndef added(model): return 1"
    shop.write("one", "new", top=added)  # which moves each loader to another line
    shop.restart_pool(reload=True)
    assert get(shop.send()) == get(shop.send("second")) == ["new", "new", "old"]
    assert get(early) == get(shop.send(task="shop.added")) == 1
    shop.write("one", "newer", top=added)
    shop.assert_outdated("has changed since it was imported")


def test_a_reload_cannot_change_what_the_worker_plans_by(shop):
    shop.write("one", "new", vram="6GB")
    shop.restart_pool(reload=True)
    waiting = shop.send()
    wait_until(lambda: "the model first is now declared otherwise" in (shop.status["outdated"] or ""))
    shop.assert_outdated("outdated", waiting)


def test_an_operators_drain_outlasts_being_outdated(shop):
    shop.app.control.broadcast("gpu_drain", reply=True, limit=1, timeout=30)
    shop.write("one", "new")
    shop.assert_outdated("has changed")
    shop.write("one", "old")
    wait_until(lambda: not shop.status["outdated"])
    assert shop.status["drained"]
