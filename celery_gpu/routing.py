"""Sending a GPU task: its queue, its headers, and the limits at the sender."""

import contextlib
import difflib
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

from celery import Celery
from celery.app import amqp, routes
from celery.utils.imports import symbol_by_name
from kombu import Exchange, Queue
from kombu.serialization import dumps

from . import headers
from .compat import canvas, errbacks
from .errors import ConfigurationError, GpuError, MessageTooLarge
from .lanes import Lanes, queue_name
from .model import find_model, get_model, models, resolve_model
from .plugin import installed, plainly, plugin_for
from .task import EACH, GpuTask, TaskOptions
from .units import format_size
lazy from .intake import for_sending

_CHOICES = {"lane": headers.LANE, "model": headers.MODEL, "project": headers.PROJECT}


def choose(
    lanes: Lanes, task: TaskOptions | None, options: Mapping[str, Any], given: Mapping[str, Any], queue: Any
) -> dict[str, Any]:
    """The headers that name a call's lane, model and project.

    Each comes from the call's options, else its queue's name, else its headers, else its task.
    Without the task's code, the model may stay open: the worker that forwards the message settles it.
    """
    in_queue = dict(zip(_CHOICES, own_queue(lanes, queue) or (), strict=False))

    def pick(name: str) -> Any:
        if options.get(name) is not None:
            return options[name]
        return in_queue.get(name) or given.get(_CHOICES[name]) or getattr(task, name, None)

    lane, model, project = map(pick, _CHOICES)
    chosen = {headers.LANE: lanes.default if lane is None else lanes.resolve(lane)}
    if model is not None:
        known = task or not isinstance(model, str) or find_model(model)
        chosen[headers.MODEL] = resolve_model(model, sending=True) if known else model
        if task and (task.bare or get_model(chosen[headers.MODEL]).is_bare) and model != task.model:
            raise ConfigurationError(f"model={model!r} won't do: a task with vram= or gpus= has no model.")
    if project is not None:
        chosen[headers.PROJECT] = str(project).strip()
    return chosen


def declared_for(task: Any, args: Any) -> TaskOptions:
    """A `map` takes its defaults from the task that it maps."""
    if task.name == EACH and args and isinstance(mapped := task.app.tasks.get(args[0]), GpuTask):
        task = mapped
    declared: TaskOptions = task.gpu
    return declared


def with_inherited(app: Any, task: TaskOptions | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """A step's options, with what its chain, chord or group chose wherever it has no choice of its own."""
    options = dict(options)
    inherited = options.pop(headers.INHERITED, None) or {}
    in_queue = own_queue(installed[app].settings.lanes, options.get("queue")) if app in installed else None
    own = {name for name, value in zip(_CHOICES, in_queue or (), strict=False) if value}
    for name, choice in inherited.items():
        if name in own or options.get(name) is not None:
            continue
        if name != "model" or _shares_first_model(app, task, choice["tasks"]):
            options[name] = choice["value"]
    return options


def _shares_first_model(app: Any, task: TaskOptions | None, names: list[str]) -> bool:
    """Whether `task` is declared on the same model as the first GPU task in `names`."""
    if task is None:
        return len(names) == 1
    known = (app.tasks.get(name) for name in names)
    first = next((each.gpu for each in known if isinstance(each, GpuTask) and not each.gpu.bare), None)
    if first is None or task.bare:
        return False
    variants = {each.model.partition(":")[2].strip().lower() for each in (first, task)} - {""}
    return find_model(first.model) is find_model(task.model) and len(variants) < 2


def own_queue(lanes: Lanes, queue: Any) -> tuple[str, str] | None:
    """The lane and model of one of the plugin's queues. `batch.emails` may well be the user's."""
    parts = lanes.split(getattr(queue, "name", queue)) if queue else None
    return parts if parts and (not parts[1] or find_model(parts[1])) else None


class Queues(amqp.Queues):
    """Takes lanes in -Q and -X as they are typed, also when Celery may not create queues."""

    app: Celery
    included: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()

    def for_gpu(self, name: str) -> Queue:
        queues: Any = self
        if name not in self:
            arguments = queues.new_missing(name).queue_arguments
            queues.add(Queue(name, Exchange(name), name, queue_arguments=arguments))
        queue: Queue = self[name]
        return queue

    def select(self, include: Any) -> None:
        self.included = tuple(self._tidy(include))
        super().select(list(self.included))

    def deselect(self, exclude: Any) -> None:
        names = self._tidy(exclude)
        self.excluded += tuple(names)
        super().deselect(names)

    def _tidy(self, given: Any) -> list[str]:
        names = [
            name for each in ([given] if isinstance(given, str) else given or ()) if (name := each.strip())
        ]
        with plainly():
            lanes = plugin_for(self.app).settings.lanes
        return [
            self.for_gpu(queue_name(*parts)).name
            if name not in self and (parts := lanes.split(name))
            else name
            for name in names
        ]


class Router(routes.Router):
    app: Any
    queues: Any
    routes: Any

    def route(
        self, options: Any, name: str, args: Any = (), kwargs: Any = None, task_type: Any = None
    ) -> Any:
        if task_type is None and models and self.app.autofinalize:
            task_type = self.app.tasks.get(name)
        task = declared_for(task_type, args) if isinstance(task_type, GpuTask) else None
        if task and name == EACH:
            name = args[0]  # for task_routes
        if not task and task_type is not None:
            self._refuse_stock_map(name, task_type)
        if inherited := options.get(headers.INHERITED):
            own, options = options, with_inherited(self.app, task, options)
            if task_type is None:  # if it is a GPU task, the worker that gets it forwards it by this header
                options["headers"] = {**(options.get("headers") or {}), headers.INHERITED: inherited}
                if not ("lane" in own or "model" in own or self._seems_gpu_task(name, args, kwargs, own)):
                    return super().route(options, name, args, kwargs, task_type)
        if not task and (task_type is not None or not ("lane" in options or "model" in options)):
            return super().route(options, name, args, kwargs, task_type)

        _check_spelling(tuple(options))
        if self.routes and (found := self.lookup_route(name, args, kwargs or {}, options, task_type)):
            route = {"queue": found} if isinstance(found, str) else dict(found)
            if options.get("lane") is not None:
                route = {k: v for k, v in route.items() if k not in ("queue", "exchange", "routing_key")}
            options = route | {key: value for key, value in options.items() if value is not None}
        lanes = plugin_for(self.app).settings.lanes
        given, queue = options.get("headers") or {}, options.get("queue")
        chosen = choose(lanes, task, options, given, queue)
        options = {key: value for key, value in options.items() if key not in _CHOICES}
        options["headers"] = {**given, **chosen, headers.SENT_AT: time.time()}
        if (queue and not own_queue(lanes, queue)) or (not queue and options.get("exchange")):
            # The user's own route. A worker there forwards the task, by these headers.
            return self.expand_destination(options)
        model = chosen.get(headers.MODEL, "")
        target = queue_name(chosen[headers.LANE], model if find_model(model) else "")
        return {**options, "queue": self.queues.for_gpu(target), "exchange": None, "routing_key": None}

    def _seems_gpu_task(self, name: str, args: Any, kwargs: Any, options: Any) -> bool:
        """For a step whose code is not here. A worker that has models would have its GPU tasks too."""
        if options.get("queue") or (
            self.routes and self.lookup_route(name, args, kwargs or {}, options, None)
        ):
            return False
        return not (models and self.app.current_worker_task)

    def _refuse_stock_map(self, name: str, task_type: Any) -> None:
        if getattr(task_type, "name", "") in ("celery.map", "celery.starmap") and isinstance(
            self.app.tasks.get(name), GpuTask
        ):
            raise ConfigurationError(
                f"{task_type.name} would load the model of {name} outside its runner. "
                "Use the task's own .map(), .starmap() or .chunks()."
            )


@functools.lru_cache(maxsize=256)
def _check_spelling(options: tuple[str, ...]) -> None:
    """Celery accepts any option in silence, so a slip would send the task to the default lane or model."""
    for option in options:
        if option not in _CHOICES and (close := difflib.get_close_matches(option.lower(), _CHOICES, 1, 0.75)):
            raise ConfigurationError(f"A GPU task has no option {option!r}. Did you mean {close[0]!r}?")


class _SizeCheck:
    """Stands in for a producer, to measure a body without serializing it twice."""

    def __init__(self, producer: Any, task: str, limit: int) -> None:
        self._producer, self._task, self._limit = producer, task, limit

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def publish(self, body: Any, serializer: str | None = None, **options: Any) -> Any:
        content_type, encoding, data = dumps(body, serializer or self._producer.serializer)
        if len(data) > self._limit:
            raise MessageTooLarge(
                f"The arguments of {self._task} take {format_size(len(data))}, over the limit of "
                f"{format_size(self._limit)} (gpu_max_message_size). Store the data, and pass a "
                "reference to it, such as a path or a URL."
            )
        return self._producer.publish(data, content_type=content_type, content_encoding=encoding, **options)


class AMQP(amqp.AMQP):
    app: Any

    def Queues(self, *args: Any, **kwargs: Any) -> Any:
        queues: Any = super().Queues(*args, **kwargs)
        queues.__class__ = _extend(type(queues), Queues)
        queues.app = self.app
        return queues

    def Router(self, *args: Any, **kwargs: Any) -> Any:
        router = super().Router(*args, **kwargs)
        router.__class__ = _extend(type(router), Router)
        return router

    def _create_task_sender(self) -> Callable[..., Any]:
        send = super()._create_task_sender()  # type: ignore[misc]

        def send_within_limits(producer: Any, name: str, message: Any, **options: Any) -> Any:
            given = options.get("headers")
            if not given or headers.SENT_AT not in given:
                return send(producer, name, message, **options)
            plugin = plugin_for(self.app)
            try:
                lane = plugin.settings.lanes.get(given.get(headers.LANE))
                if lane and (lane.max_depth or lane.max_wait) and _is_new_work(message):
                    plugin.backpressure.admit(lane, given.get(headers.MODEL, ""))
                producer = for_sending(producer, plugin.settings)
                if headers.ERRBACK not in given:  # which holds all of a message that was accepted
                    producer = _SizeCheck(producer, name, plugin.settings.max_message_size)
                return send(producer, name, message, **options)
            except GpuError:
                with contextlib.suppress(AttributeError):  # Celery has subscribed to its result already
                    self.app.backend.result_consumer.cancel_for(message.properties["correlation_id"])
                raise

        return send_within_limits


def _is_new_work(message: Any) -> bool:
    """Refusing a retry, a later step or the rest of a group would strand work that was accepted."""
    fields = message.headers or message.body
    later = message.body[2].get("chain") if isinstance(message.body, tuple) else None
    in_group = fields.get("group_index") or (
        later and later[0]["options"].get("group_index")
    )  # its last step says
    return not (fields.get("retries") or fields.get("parent_id") or in_group)


def _extend(current: type, ours: type) -> type:
    """Our behaviour on top of whatever subclass the app already uses."""
    if issubclass(current, ours):
        return current
    return ours if issubclass(ours, current) else type(ours.__name__, (ours, current), {})


def install_routing(app: Any) -> None:
    """Setting `task_routes` would shadow the user's own, so the router itself is extended."""
    from .purging import Control

    canvas.patch()
    errbacks.patch()
    app.control_cls = _extend(symbol_by_name(app.control_cls), Control)
    if control := vars(app).get("control"):
        control.__class__ = app.control_cls
    app.amqp_cls = _extend(symbol_by_name(app.amqp_cls), AMQP)
    if made := vars(app).get("amqp"):
        made.__class__ = app.amqp_cls
        for cached in ("queues", "router", "send_task_message"):
            vars(made).pop(cached, None)
