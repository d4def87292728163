"""What a new user installs, and what it needs."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from importlib import metadata
from pathlib import Path

import pytest

from celery_gpu.local import LocalProcess, free_port

ROOT = Path(__file__).parents[1]
QUICKSTART = ROOT / "examples/quickstart.py"
STAND_IN = """
class SentenceTransformer:
    def __init__(self, name):
        self.device = None

    def to(self, device):
        self.device = device

    def encode(self, text):
        return [self.device, len(text)]
"""
WITHOUT_POSIX = """
import os, select, signal, socket, sys

import celery.app.base, redis  # their own support is not under test, and they go by sys.platform

for name in ("fcntl", "resource", "pwd", "grp", "termios"):
    sys.modules[name] = None
for module, names in {
    os: "fork register_at_fork getuid geteuid getgid setsid killpg uname sysconf O_CLOEXEC O_NOFOLLOW",
    select: "poll epoll",
    signal: "SIGKILL SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGCHLD SIGALRM",
    socket: "AF_UNIX",
}.items():
    for name in names.split():
        delattr(module, name)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def package_files(folder):
    files = (path.relative_to(folder) for path in (folder / "celery_gpu").rglob("*") if path.is_file())
    return {str(path) for path in files if "__pycache__" not in path.parts}


def test_the_quickstart_is_short_and_its_page_shows_it_whole():
    code = QUICKSTART.read_text()
    assert len(code.splitlines()) <= 20
    assert f"```python\n{code}```" in (ROOT / "docs/quickstart.md").read_text()


def test_the_extras_that_messages_and_docs_name_exist_and_each_is_described():
    table = (ROOT / "pyproject.toml").read_text().partition("optional-dependencies]")[2].partition("\n\n")[0]
    extras = set(re.findall(r"^([\w-]+) =", table, re.MULTILINE))
    page = (ROOT / "docs/deploying.md").read_text().partition("| Extra |")[2].partition("\n\n")[0]
    assert set(re.findall(r"^\| `([\w-]+)`", page, re.MULTILINE)) == extras
    for path in [*ROOT.glob("celery_gpu/**/*.py"), *ROOT.glob("docs/*.md"), ROOT / "README.md"]:
        for named in re.findall(r'(?:"\.|clone)\[([\w,-]+)\]|`([\w-]+)`\s+\[?extra', path.read_text()):
            assert set("".join(named).split(",")) <= extras, path


def test_sending_a_task_needs_nothing_that_only_posix_has(gpu_redis):
    sender = f"""
        import celery_gpu
        from celery_gpu import huggingface, servers
        from quickstart import app, embed

        huggingface.pipeline("text-classification", "owner/name")
        servers.ollama("llama", "llama3")
        app.conf.update(broker_url={gpu_redis.url!r}, result_backend={gpu_redis.url!r})
        assert embed.delay("hi").state == "PENDING"
        (embed.s("hi").set(lane="batch") | embed.s()).delay()
        assert celery_gpu.stream and celery_gpu.status(app)
    """
    run(sys.executable, "-c", WITHOUT_POSIX + textwrap.dedent(sender), cwd=QUICKSTART.parent)
    assert [gpu_redis.client().llen(f"{lane}.minilm") for lane in ("realtime", "batch")] == [1, 1]


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the working tree, so that changes are tested before they are committed."""
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "celery_gpu", folder / "celery_gpu")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost")
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message=Copy")
    return folder


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_base_install_runs_the_quickstart_from_an_empty_folder(source, clone, gpu_redis, tmp_path):
    venv, home = tmp_path / "venv", tmp_path / "home"
    python, celery = venv / "bin/python", venv / "bin/celery"
    pip = (sys.executable, "-m", "pip", "--python", python)
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    requirement = f"git+{clone.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, clone)
        [requirement] = tmp_path.glob("*.whl")
    run(*pip, "install", "--no-compile", "--constraint", ROOT / "requirements-dev.txt", requirement)

    [site] = venv.glob("lib/*/site-packages")
    files = package_files(site)
    assert files == package_files(clone)
    for kind in ("py.typed", ".lua", ".html", ".css", ".js", "migrations/"):
        assert any(kind in name for name in files), kind
    installed = {each.name.lower() for each in metadata.distributions(path=[str(site)])}
    assert installed.isdisjoint({"torch", "numpy", "httpx", "flower", "pytest", "huggingface_hub"})
    assert len(installed) <= 35, installed

    home.mkdir()
    shutil.copy(QUICKSTART, home)
    (site / "sentence_transformers.py").write_text(STAND_IN)
    env = {
        "PATH": str(venv / "bin") + os.pathsep + os.defpath,
        "HOME": str(home),
        "CELERY_BROKER_URL": gpu_redis.url,
        "CELERY_RESULT_BACKEND": gpu_redis.url,
        "CELERY_GPU_DEVICES": "cpu",
        "CELERY_GPU_LEDGER_DIR": str(tmp_path / "ledger"),
    }
    command = [celery, "--workdir", home, "-A", "quickstart", "worker", "-Q", "realtime", "--loglevel=INFO"]
    worker = LocalProcess("worker", command, tmp_path / "worker.log", env)
    worker.start()
    try:
        worker.wait_for_log(" ready.", 120)
        call = "from quickstart import embed; print(embed.delay('Hello').get(timeout=120))"
        assert run(python, "-c", call, cwd=home, env=env) == "['cpu', 5]\n"
        assert "minilm" in run(celery, "-A", "quickstart", "gpu", "status", cwd=home, env=env)
    finally:
        worker.stop(60)
        worker.close()
    assert "Traceback" not in worker.log
    assert "minilm" in run(celery, "-A", "quickstart", "gpu", "history", cwd=home, env=env)
    assert "estimate" in run(celery, "gpu", "--help", cwd=home, env=env)  # imports every command

    for extra, arguments, more in [
        ("huggingface", ["estimate", "owner/name"], {}),
        ("postgresql", ["history"], {"CELERY_GPU_DATABASE_URL": "postgresql://localhost/none"}),
        ("local-redis", ["local-redis", "--port", str(free_port())], {"PATH": str(venv / "bin")}),
    ]:
        command = [celery, "-A", "quickstart", "gpu", *arguments]
        done = subprocess.run(command, cwd=home, env=env | more, capture_output=True, text=True, timeout=120)
        assert done.returncode
        assert re.search(f"pip install.*{extra}", done.stderr), done.stderr
        assert "Traceback" not in done.stderr
