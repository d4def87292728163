"""The lane, model and project of a call: from its options, its queue, its chain or its task."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..core import headers
from ..core.lanes import Lanes
from ..errors import ConfigurationError
from ..models.model import GpuModel
from ..models.registry import find_model, get_model, name_of, resolve_model
from ..models.sets import for_task
from .plugin import installed

EACH = "celery.gpu_starmap"


@dataclass(frozen=True)
class TaskOptions:
    model: str
    lane: str | None
    project: str | None
    batch_size: int | None
    batch_wait: float
    preemptible: bool
    expected_time: float | None
    bound: bool
    bare: bool  # it has no model, only memory of its own
    arrays: bool = False  # its results keep their dtype and shape


def options_of(task: Any) -> TaskOptions | None:
    """None for an ordinary task."""
    options = getattr(task, "gpu", None)
    return options if isinstance(options, TaskOptions) else None


CHOICES = {"lane": headers.LANE, "model": headers.MODEL, "project": headers.PROJECT}


def choose(
    lanes: Lanes, task: TaskOptions | None, options: Mapping[str, Any], given: Mapping[str, Any], queue: Any
) -> dict[str, Any]:
    """The headers that name a call's lane, model and project.

    Each comes from the call's options, else its queue's name, else its headers, else its task.
    Without the task's code, the model may stay open: the worker that forwards the message settles it.
    """
    in_queue = dict(zip(CHOICES, own_queue(lanes, queue) or (), strict=False))

    def pick(name: str) -> Any:
        if options.get(name) is not None:
            return options[name]
        return in_queue.get(name) or given.get(CHOICES[name]) or getattr(task, name, None)

    lane, model, project = map(pick, CHOICES)
    chosen = {headers.LANE: lanes.default if lane is None else lanes.resolve(lane)}
    if model is not None:
        model = for_task(task.model if task else "", model)
        known = task or not isinstance(model, str) or find_model(model)
        chosen[headers.MODEL] = resolve_model(model, sending=True) if known else model
        if task and (task.bare or get_model(chosen[headers.MODEL]).is_bare) and model != task.model:
            raise ConfigurationError(f"model={model!r} won't do: a task with vram= or gpus= has no model.")
    if project is not None:
        chosen[headers.PROJECT] = str(project).strip()
    return chosen


def declared_for(task: Any, args: Any) -> TaskOptions:
    """A `map` takes its defaults from the task that it maps."""
    mapped = options_of(task.app.tasks.get(args[0])) if task.name == EACH and args else None
    return mapped or task.gpu


def with_inherited(app: Any, task: TaskOptions | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """A step's options, with what its chain, chord or group chose wherever it has no choice of its own."""
    options = dict(options)
    inherited = options.pop(headers.INHERITED, None) or {}
    in_queue = own_queue(installed[app].settings.lanes, options.get("queue")) if app in installed else None
    own = {name for name, value in zip(CHOICES, in_queue or (), strict=False) if value}
    for name, choice in inherited.items():
        if name in own or options.get(name) is not None:
            continue
        if name != "model":
            options[name] = choice["value"]
        elif (model := _inherited_model(app, task, choice["value"], choice["tasks"])) is not None:
            options[name] = model
    return options


def _inherited_model(app: Any, task: TaskOptions | None, chosen: Any, names: list[str]) -> Any:
    """What `task` takes of a choice for the first GPU task in `names`, by the models that they share."""
    if task is None:
        return chosen if len(names) == 1 else None
    known = (options_of(app.tasks.get(name)) for name in names)
    first = next((each for each in known if each and not each.bare), None)
    if first is None or task.bare:
        return None
    if find_model(first.model) is find_model(task.model):
        return chosen if _variants_agree(first.model, task.model) else None
    declared, own = _parts(first.model), _parts(task.model)
    changes = {
        model: part
        for model, part in _parts(name_of(chosen)).items()
        if model in declared and model in own and ":" in part and _variants_agree(declared[model], own[model])
    }
    return name_of([*(own | changes).values()]) if changes else None


def _parts(name: str) -> dict[GpuModel[Any], str]:
    model = find_model(name)
    return {each: part for part, each in model.parts(name).items()} if model else {}


def _variants_agree(*names: str) -> bool:
    return len({name.partition(":")[2].strip().lower() for name in names} - {""}) < 2


def own_queue(lanes: Lanes, queue: Any) -> tuple[str, str] | None:
    """The lane and model of one of the plugin's queues. `batch.emails` may well be the user's."""
    parts = lanes.split(getattr(queue, "name", queue)) if queue else None
    return parts if parts and (not parts[1] or find_model(parts[1])) else None
