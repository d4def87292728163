"""`lane=`, `model=` and `project=` on a whole chain, chord or group.

Celery gives such options to the first step alone, or lets them replace each member's own, and drops them
when one canvas is put inside another. So they are written into each step as soon as they are given, under
one option of their own, which the router reads.
"""

import secrets
from collections.abc import Mapping
from typing import Any

from ..compat.canvas import changed_copy, copy_of, replace_steps
from ..core import headers
from ..models.model import GpuModel
from ..models.registry import resolve_model
from .choices import CHOICES, EACH, options_of
from .plugin import installed

_PASSED_ON = ("lane", "project")
_OWNER = "gpu_canvas"  # tells what a canvas chose before from what one inside it chose


def has_choices(options: Mapping[str, Any]) -> bool:
    return not CHOICES.keys().isdisjoint(options)


def for_sending(whole: Any, options: dict[str, Any]) -> Any:
    """A copy whose steps carry all the choices. It takes those out of `options`."""
    whole = copy_of(whole)
    given = {name: options.pop(name) for name in options.keys() & CHOICES}
    whole.options.update({name: value for name, value in given.items() if value is not None})
    _check(whole.app, whole.options, hand_down(whole))
    for name in (*CHOICES, _OWNER):
        whole.options.pop(name, None)
    return whole


def hand_down(whole: Any) -> list[str]:
    """Replace its steps with copies that carry its choices. Returns their tasks' names, in order."""
    owner, names = whole.options.setdefault(_OWNER, secrets.token_hex(4)), []
    chosen = {name: value for name in CHOICES if (value := whole.options.get(name)) is not None}
    if isinstance(chosen.get("model"), GpuModel):
        chosen["model"] = chosen["model"].name
    if "project" in chosen:
        chosen["project"] = str(chosen["project"])

    def mark(step: Any) -> None:
        if (name := step.args[0] if step.task == EACH else step.task) not in names:
            names.append(name)
        ours = {key: {"value": value, "by": owner} for key, value in chosen.items()}
        if "model" in ours:  # which step is the first on a GPU can only be told where the tasks' code is
            ours["model"]["tasks"] = list(names)
        before = step.options.get(headers.INHERITED, {})
        step.options[headers.INHERITED] = ours | {
            key: was for key, was in before.items() if was["by"] != owner
        }

    replace_steps(whole, mark)
    return names


def in_place_of(task: Any, replacement: Any) -> Any:
    """A copy whose steps carry the choices of the running `task`, as if they followed it in a chain."""
    request, declared = task.request, options_of(task)
    if declared:
        chosen = {name: request.get(header) for name, header in CHOICES.items()}
    else:
        chosen = _in_headers(request.headers)
    ours = {
        name: {"value": value, "by": request.id}
        for name, value in chosen.items()
        if value is not None and not (name == "model" and declared and declared.bare)
    }

    def mark(step: Any) -> None:
        inherited = dict(ours)
        if "model" in ours:
            inherited["model"] = {**ours["model"], "tasks": [task.name, step.task]}
        step.options[headers.INHERITED] = inherited | step.options.get(headers.INHERITED, {})

    return changed_copy(replacement, task.app, mark) if ours else replacement


def for_ordinary_task(task: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Its lane and project travel in a header, in case it is replaced by GPU tasks."""
    if options_of(task) or not (chosen := _passed_on(options)):
        return options
    return options | {"headers": {**(options.get("headers") or {}), headers.INHERITED: _as_inherited(chosen)}}


def for_retry(task: Any, request: Any) -> dict[str, Any]:
    """Options that keep an ordinary task's lane and project, whatever headers its retry is given."""
    chosen = {} if options_of(task) else _in_headers(request.headers)
    return {headers.INHERITED: _as_inherited(chosen)} if chosen else {}


def _as_inherited(chosen: Mapping[str, Any]) -> dict[str, Any]:
    return {name: {"value": str(value), "by": ""} for name, value in chosen.items()}


def _passed_on(options: Mapping[str, Any]) -> dict[str, Any]:
    """Not the model, which is meant for the first GPU task that the canvas itself has."""
    inherited = options.get(headers.INHERITED) or {}
    values = [(name, inherited.get(name, {}).get("value")) for name in _PASSED_ON]
    values += [(name, options.get(name)) for name in _PASSED_ON]
    return {name: value for name, value in values if value is not None}


def _in_headers(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """A sender that lacks an ordinary task's code may have taken it for a GPU task."""
    given = given or {}
    own = {name: given.get(CHOICES[name]) for name in _PASSED_ON}
    return _passed_on(own | {headers.INHERITED: given.get(headers.INHERITED)})


def _check(app: Any, options: dict[str, Any], names: list[str]) -> None:
    """A slip should raise here, and not in a worker after some steps have run."""
    if app in installed and any(options_of(app.tasks.get(name)) for name in names):
        if options.get("lane") is not None:
            installed[app].settings.lanes.resolve(options["lane"])
        if options.get("model") is not None:
            resolve_model(options["model"], sending=True)
