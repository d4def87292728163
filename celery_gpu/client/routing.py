"""Sending a GPU task: its queue, its headers, and the limits at the sender."""

import contextlib
import difflib
import functools
import time
from collections.abc import Callable
from typing import Any

from celery import Celery
from celery.app import amqp, routes
from kombu import Exchange, Queue
from kombu.serialization import dumps

from ..compat.app import mix_in
from ..core import headers
from ..core.lanes import queue_name
from ..core.projects import label_of
from ..errors import ConfigurationError, GpuError, MessageTooLarge
from ..models.registry import find_model, models
from ..units import format_size
from .choices import CHOICES, EACH, choose, declared_for, own_queue, with_inherited
from .later_steps import with_routes
from .plugin import plainly, plugin_for
from .step_options import for_ordinary_task
from .task import GpuTask
lazy from ..broker import for_sending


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
        if noted := options.get(headers.ROUTE):
            options = {key: value for key, value in options.items() if key != headers.ROUTE}
            if task_type is None or not find_model(noted[headers.MODEL]):
                target = queue_name(noted[headers.LANE], noted[headers.MODEL])
                return self._to_queue(target, self._with_headers(options, noted))
        task = declared_for(task_type, args) if isinstance(task_type, GpuTask) else None
        if task and name == EACH:
            name = args[0]  # for task_routes
        if not task and task_type is not None:
            self._refuse_stock_map(name, task_type)
        if not task and (task_type is not None or headers.INHERITED not in options):
            options = for_ordinary_task(task_type, options)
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
        options = self._with_headers(options, chosen)
        if (queue and not own_queue(lanes, queue)) or (not queue and options.get("exchange")):
            # The user's own route. A worker there forwards the task, by these headers.
            return self.expand_destination(options)
        model = chosen.get(headers.MODEL, "")
        target = queue_name(chosen[headers.LANE], model if find_model(model) else "")
        return self._to_queue(target, options)

    def _with_headers(self, options: Any, chosen: dict[str, Any]) -> dict[str, Any]:
        given = {**(options.get("headers") or {}), **chosen, headers.SENT_AT: time.time()}
        if (parent := self.app.current_worker_task) and (began_at := headers.began_at(parent.request)):
            given[headers.BEGAN_AT] = began_at
        kept = {
            key: value for key, value in options.items() if key not in CHOICES and key != headers.INHERITED
        }
        return kept | {"headers": given}

    def _to_queue(self, name: str, options: dict[str, Any]) -> dict[str, Any]:
        return {**options, "queue": self.queues.for_gpu(name), "exchange": None, "routing_key": None}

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
        if option not in CHOICES and (close := difflib.get_close_matches(option.lower(), CHOICES, 1, 0.75)):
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
        mix_in(queues, Queues)
        queues.app = self.app
        return queues

    def Router(self, *args: Any, **kwargs: Any) -> Any:
        router = super().Router(*args, **kwargs)
        mix_in(router, Router)
        return router

    def _create_task_sender(self) -> Callable[..., Any]:
        send = super()._create_task_sender()  # type: ignore[misc]

        def send_within_limits(producer: Any, name: str, message: Any, **options: Any) -> Any:
            if models and isinstance(body := message.body, tuple) and any(body[2].values()):
                message = message._replace(body=(*body[:2], with_routes(self.app, body[2])))
            given = options.get("headers")
            if not given or headers.SENT_AT not in given:
                return send(producer, name, message, **options)
            plugin = plugin_for(self.app)
            try:
                lane = plugin.settings.lanes.get(given.get(headers.LANE))
                project = label_of(given.get(headers.PROJECT))
                limited = lane and (
                    lane.max_depth or lane.max_wait or plugin.settings.projects.of(project).max_depth
                )
                if lane and limited and _is_new_work(message):
                    plugin.backpressure.admit(lane, given.get(headers.MODEL, ""), project)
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
