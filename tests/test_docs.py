"""The manual says what the code has, and its examples are valid."""

import ast
import inspect
import re
from dataclasses import fields
from pathlib import Path

import click
import pytest

import celery_gpu
from celery_gpu.cli import gpu
from celery_gpu.client import declare
from celery_gpu.client.plugin import FLAGS
from celery_gpu.core import lanes
from celery_gpu.core.settings import Settings
from celery_gpu.models.registry import models

ROOT = Path(__file__).parent.parent
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CONTRIBUTING.md", ROOT / "examples/README.md"]
REFERENCE = (ROOT / "docs/reference.md").read_text()


def first_column(heading):
    section = REFERENCE.partition(f"# {heading}\n")[2].partition("\n#")[0]
    return {
        name for cell in re.findall(r"^\| (.*?) \|", section, re.M) for name in re.findall("`(.*?)`", cell)
    }


def keywords(function):
    return {
        name
        for name, each in inspect.signature(function).parameters.items()
        if each.kind is each.KEYWORD_ONLY
    }


def test_the_reference_lists_exactly_the_options_and_settings():
    assert first_column("`@gpu_model`") == keywords(celery_gpu.gpu_model)
    assert first_column("`@gpu_task`") == keywords(celery_gpu.gpu_task) | set(declare._NEEDS)
    assert first_column("Settings") == {f"gpu_{each.name}" for each in fields(Settings)}
    assert first_column("Lane options") == set(lanes._OPTIONS)
    assert [name for name in (*celery_gpu.__all__, *FLAGS) if f"`{name}`" not in REFERENCE] == []


def commands(group, prefix="gpu"):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        yield f"{prefix} {name}", command
        if isinstance(command, click.Group):
            yield from commands(command, f"{prefix} {name}")


def test_every_command_is_listed():
    page = (ROOT / "docs/commands.md").read_text()
    listed = [name for name, _ in commands(gpu) if re.search(rf"`{name.removeprefix('gpu ')}\b", page)]
    assert listed == [name for name, _ in commands(gpu)]


def test_the_commands_that_pages_show_have_those_flags():
    known = {name: {flag for each in it.params for flag in each.opts} for name, it in commands(gpu)}
    names = "|".join(sorted(known, key=len, reverse=True))
    shown = re.findall(rf"celery (?:-A \w+ )?({names})\b([^`#\n]*)", "\n".join(map(Path.read_text, PAGES)))
    used = {(name, flag) for name, rest in shown for flag in re.findall(r" (--?[a-z][\w-]*)", rest)}
    assert used
    assert [(name, flag) for name, flag in used if flag not in known[name]] == []


def test_the_readme_leads_to_every_page():
    readme = MANUAL[0].read_text()
    assert [page.name for page in MANUAL[1:] if f"(docs/{page.name})" not in readme] == []


def test_nothing_tells_users_to_fetch_the_package_by_name():
    """It is not on PyPI, where anybody could take that name."""
    paths = [*PAGES, *ROOT.glob("celery_gpu/**/*.py"), *ROOT.glob("examples/**/*.py")]
    assert [path for path in paths if re.search(r"pip install[^`#\n]*celery[-_]gpu", path.read_text())] == []


def test_the_files_and_functions_in_the_architectures_walks_exist():
    page = (ROOT / "docs/architecture.md").read_text().partition("## The worker")[2].partition("\n## ")[0]
    worker = ROOT / "celery_gpu/worker"
    assert [name for name in re.findall(r"`([\w./]+\.py)`", page) if not (worker / name).exists()] == []
    for owner, method in re.findall(r"`([A-Z]\w+)\.(\w+)`", page):
        assert f"def {method}(" in (worker / f"core/{owner.lower()}.py").read_text()


def test_the_errors_that_troubleshooting_quotes_are_in_the_source():
    source = "".join(
        re.sub(r'"\s*\n\s*f?"', "", path.read_text()) for path in ROOT.glob("celery_gpu/**/*.py")
    )
    quoted = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    not_ours = ("Working outside", "Cannot re-initialize")
    texts = [
        text.removeprefix("has 3 tasks ").removeprefix("is too big for ")
        for text in quoted
        if not text.startswith(not_ours)
    ]
    assert [text for text in texts if text not in source] == []


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT))
)
def test_links_lead_somewhere(page):
    for target in re.findall(
        r"\]\((?!https?:)(.*?)\)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    ):
        path, _, anchor = target.partition("#")
        linked = page.parent / path if path else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}, (
                target
            )


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_the_declarations_in_each_example_are_accepted(page):
    """Runs each decorated function's declaration. Whole programs are run by tests/examples."""
    before, shared = dict(models), {"gpu_model": celery_gpu.gpu_model, "minilm": "minilm"}
    try:
        for snippet in snippets(page):
            models.clear()
            tree = compile(snippet, page.name, "exec", ast.PyCF_ONLY_AST | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            for node in (node for node in tree.body if isinstance(node, ast.FunctionDef)):
                if not node.decorator_list:
                    exec(ast.unparse(node), shared)
                for decorator in node.decorator_list:
                    name = ast.unparse(getattr(decorator, "func", decorator))
                    if name == "gpu_model":
                        exec(ast.unparse(node), dict(shared))
                        assert models
                    elif name == "gpu_task":
                        given = [each for each in decorator.keywords if each.arg != "model"]
                        model = {"model": "any"} if len(given) < len(decorator.keywords) else {}
                        options = {each.arg: eval(ast.unparse(each.value)) for each in given}
                        assert callable(celery_gpu.gpu_task(**model, **options))
    finally:
        models.clear()
        models.update(before)


def test_the_readme_shows_the_quickstart_that_is_tested():
    assert (ROOT / "examples/quickstart.py").read_text() in snippets(ROOT / "README.md")
