"""Running a call: one request, or a batch of them.

One request runs inside Celery's own tracer, also as a batch of one. In a larger batch every request is
started, the function is called on this thread's own stack, and only then does the tracer finish each request
with its own outcome.
"""

import logging
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from celery.exceptions import Ignore, SoftTimeLimitExceeded, TaskPredicate

from ..client import direct, errbacks
from ..client.batch_request import SplitBatch
from ..client.batched_task import copy_of_result
from ..client.task import GpuTask, calls
from ..compat.tracer import SplitTracer
from ..core import headers
from ..core.to_builtin import private_copy
from ..core.torch_memory import free_cached_memory
from ..errors import BatchError, ConfigurationError, ServerError, ServerLost
from ..hosting import Hosted
from .contexts import own_context, run_shared
from .faults import corrupts_context, is_out_of_memory
from .outbox import Outbox
from .outcomes import outcome_of
from .protocol import Call, End, Failure, Outcome

logger = logging.getLogger(__name__)

_NO_RESULT: Any = object()


@dataclass(slots=True, eq=False)
class _Item:
    id: str
    request: Any = None  # Celery's
    args: Sequence[Any] = ()  # as the function gets them
    kwargs: Any = None
    context: Any = None  # its own context variables, in a batch of several
    start_error: Exception | None = None
    result: Any = _NO_RESULT
    error: tuple[Exception, Any] | None = None
    handed_back: Outcome | None = None  # for the worker to decide on
    outcome: Outcome = (End.RUN_ALONE, None, 0.0)


class Executor:
    """Belongs to the thread that makes it."""

    _task: Any
    started = 0.0
    shared = False  # another thread has been in a call beside this one
    on_return: Callable[[], None] | None = None

    def __init__(self, app: Any, model: Any, outbox: Outbox, tracers: Mapping[str, SplitTracer]) -> None:
        self._tasks, self._model, self._outbox, self._tracers = app.tasks, model, outbox, tracers
        self._hosted = isinstance(model, Hosted)
        self._arriving: _Item | None = None
        self._to_compute: list[Sequence[_Item]] = []
        self._computing = self._out_of_time = self.stopped = False
        self._limit: int | None = None
        self._warned: set[tuple[str, str]] = set()
        self.ticket: int | None = None  # of the call in hand, until it is reported
        self.items: list[_Item] = []
        self.lock = threading.Lock()  # held to interrupt the function from another thread
        calls.invoke = self.invoke

    def run(self, call: Call) -> None:
        self.begin(call)
        self.finish(call)

    def close(self) -> None:
        self._model = None

    def begin(self, call: Call) -> None:
        self._task, self.ticket, self.started = self._tasks.get(call.task), call.ticket, time.monotonic()
        self._out_of_time = self.stopped = self.shared = self._outbox.told_waiting = False
        self._limit = None
        self.items = [_Item(fields["id"]) for fields in call.requests]

    def finish(self, call: Call) -> None:
        items, task = self.items, self._task
        self._outbox.begin(call)
        for fields in call.requests:
            fields.setdefault(headers.PROJECT, None)
        if task is None:
            for item in items:
                item.outcome = (End.UNRECORDED, Failure.of(undeclared("task", call.task)), 0.0)
        elif task.gpu.batch_size:
            self._run_batches(self._tracers[call.task], call.requests)
        else:
            self._trace_whole(items[0], *call.requests)
        with self.lock:
            abandoned, self.ticket, self.items = self.ticket is None, None, []
        if not abandoned:
            self._outbox.add(call, self.started, [item.outcome for item in items])

    def interrupt(self, soft: bool) -> type[BaseException] | None:
        """With the lock held. Returns what to raise in the function, if it is running."""
        self._out_of_time |= soft
        self.stopped |= not soft
        if not self._computing:
            return None
        return SoftTimeLimitExceeded if soft else _Stop

    def on_soft_time_limit(self, *_: object) -> None:
        self._out_of_time = True
        if self._computing:
            raise SoftTimeLimitExceeded

    # Each request

    def _trace_whole(self, item: _Item, fields: dict[str, Any]) -> None:
        self._trace(item, self._task.__trace__, fields["id"], fields["args"], fields["kwargs"], fields)

    def _trace(self, item: _Item, tracer: Callable[..., Any], *args: Any) -> None:
        self._arriving = item
        outcome = outcome_of(tracer, *args)
        self._arriving = None
        item.outcome = item.handed_back if item.handed_back and outcome[0] is not End.UNRECORDED else outcome

    def invoke(self, task: GpuTask[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        item = self._arriving
        if item is None or task is not self._task or (request := task.request).id != item.id:
            return direct.invoke(task, args, kwargs)  # called from a task's own code
        self._arriving = None
        if item.request is None:  # it was not started in a batch
            item.request, item.args, item.kwargs = request, _arguments(task, request, args), kwargs
            self._compute([item])
        if self.stopped:
            item.handed_back = (End.STOPPED, None, 0.0)
        if item.error and not item.handed_back:
            raise item.error[0].with_traceback(item.error[1])
        if item.handed_back or item.result is _NO_RESULT:
            item.handed_back = item.handed_back or item.outcome
            raise Ignore("it will run again")
        self._outbox.expect(task, request)
        return item.result

    # Batches

    def _run_batches(self, tracer: SplitTracer, requests: list[dict[str, Any]]) -> None:
        # A hook may set up the process for its request's project, as for a customer's database.
        has_hooks = tracer.has_hooks
        batches: dict[str, dict[_Item, dict[str, Any]]] = {}
        for item, fields in zip(self.items, requests, strict=True):
            batches.setdefault(repr(fields.get(headers.PROJECT)) if has_hooks else "", {})[item] = fields
        for batch in batches.values():
            if len(batch) == 1:  # tools that wrap the tracer, as Sentry does, then see the function too
                own_context().run(self._trace_whole, *batch.popitem())
            else:
                self._run_batch(tracer, batch)
        # If one item ran out of memory by itself, the batch's size was not the trouble.
        if self._limit and not any(item.handed_back for item in self.items):
            self._outbox.limit_batches(self._task.name, self._limit)

    def _run_batch(self, tracer: SplitTracer, batch: dict[_Item, dict[str, Any]]) -> None:
        started, unseen = time.monotonic(), tracer.starts_unseen
        for item, fields in reversed(batch.items()):  # in backwards and out forwards, so that hooks nest
            item.request, item.context = tracer.request(fields), own_context()
            item.context.run(self._start, item, tracer, unseen)
        self._to_compute = [ready] if (ready := [item for item in batch if item.kwargs is not None]) else []
        while self._to_compute:
            self._compute(self._to_compute.pop())
        for item in batch:
            item.context.run(self._trace, item, tracer.finish, item.request, started, item.start_error)

    def _start(self, item: _Item, tracer: SplitTracer, unseen: bool) -> None:
        """An item that can't join its batch is left without arguments."""
        task, request = self._task, item.request
        try:
            if tracer.has_succeeded(request):
                return
            if not unseen:
                with task.as_current(request):
                    tracer.start(request)
        except Exception as error:
            item.start_error, item.error = error, (error, error.__traceback__)
            return
        try:
            args, kwargs = task.validated(request.args, request.kwargs, request)
            task.split_item(args, kwargs)
            item.args, item.kwargs = _arguments(task, request, args), kwargs
        except Exception as error:
            item.error = (error, error.__traceback__)

    def _call_batch(self, group: Sequence[_Item], model: Any) -> list[Any]:
        task = self._task
        _, args, kwargs = task.split_item(group[0].args, group[0].kwargs)
        items = [task.split_item(item.args, item.kwargs)[0] for item in group]
        if len(group) > 1:  # the function may change them, and a split would run it on the changed ones
            items, args, kwargs = private_copy((items, args, kwargs))
        arguments = (model, [item.request for item in group], items, args, kwargs)
        results: list[Any]
        if len(group) > 1:
            results = run_shared([item.context for item in group], task.name, task.call_batch, *arguments)
        elif (own := group[0].context) is not None:
            results = own.run(task.call_batch, *arguments)
        else:
            results = task.call_batch(*arguments)
        # The next call may fill the same buffers.
        return list(map(copy_of_result, results)) if self._to_compute else results

    def _split(self, group: Sequence[_Item], parts: Sequence[Sequence[int]] = ()) -> None:
        half = (len(group) + 1) // 2
        parts = parts or (range(half), range(half, len(group)))
        self._to_compute += [[group[position] for position in part] for part in reversed(parts)]

    def _split_as_asked(self, group: Sequence[_Item], asked: SplitBatch) -> None:
        if asked.parts and (warning := (self._task.name, str(asked))) not in self._warned:
            self._warned.add(warning)
            logger.warning(
                "%s uses %s, which differs between its items, so its batches are split. To keep them whole, "
                "read each item's values from its request in self.batch_requests.",
                *warning,
            )
        self._split(group, asked.parts)

    # The function

    def _compute(self, group: Sequence[_Item]) -> None:
        if self.stopped:
            return
        if direct.is_spoilt() or (
            len(self.items) > 1 and (self._out_of_time or self._outbox.context_corrupt)
        ):
            self._run_alone(group)
            return
        if self._limit and len(group) > self._limit:
            self._split(group)
            return
        try:
            results = self._call(group)
        except _Stop:
            return
        except Exception as error:
            if not self._settle_raised(group, error):
                return
        else:
            for item, result in zip(group, results, strict=True):
                if self._task.gpu.batch_size and isinstance(result, Exception):
                    self._fail(item, result)
                else:
                    item.result = result
            return
        free_cached_memory()  # only now is the traceback, which kept the tensors, gone

    def _call(self, group: Sequence[_Item]) -> list[Any]:
        """Results are converted here, since that is where CUDA's errors often surface."""
        task, first = self._task, group[0]
        try:
            self._computing = True
            if self._out_of_time:
                raise SoftTimeLimitExceeded
            model = direct.for_queue(first.request.get(headers.MODEL), self._model)
            if task.gpu.batch_size:
                return self._call_batch(group, model)
            return [task.portable(task.function(model, *first.args, **first.kwargs), first.request)]
        except ServerError:
            if self._out_of_time:  # its connection was cut for that reason
                raise SoftTimeLimitExceeded from None
            raise
        except Exception, SystemExit, _Stop:
            raise
        except BaseException as error:  # such as asyncio's CancelledError, which says nothing of the runner
            raise RuntimeError(f"The task raised {error!r}.") from error
        finally:
            self._computing = False
            if self.on_return:
                with self.lock:
                    self.on_return()

    def _settle_raised(self, group: Sequence[_Item], error: Exception) -> bool:
        """Whether the device ran out of memory."""
        out_of_memory, several = is_out_of_memory(error, hosted=self._hosted), len(group) > 1
        if isinstance(error, TaskPredicate) and not several:  # the task has said what becomes of it
            self._fail(group[0], error)
        elif isinstance(error, ServerLost) and isinstance(self._model, Hosted):
            self._outbox.tell_health(self._model.health())
            for item in group:
                item.handed_back = (End.SERVER_LOST, Failure.of(error), 0.0)
        elif (several or self.shared) and corrupts_context(error, hosted=self._hosted):
            self._outbox.context_corrupt = True  # every thread sees it, whichever caused it
            self._run_alone(group)
        elif self._out_of_time and len(self.items) > 1:
            self._run_alone(group)
        elif isinstance(error, BatchError) or not several or direct.is_spoilt():
            for item in group:
                self._fail(item, error)
        elif isinstance(error, SplitBatch):
            self._split_as_asked(group, error)
        else:
            if out_of_memory:
                self._limit = (len(group) + 1) // 2
            logger.debug("Splitting a batch of %d, which raised %r.", len(group), error)
            self._split(group)
        if out_of_memory or self._to_compute:
            _release_frames(error)
        return out_of_memory and not self._outbox.context_corrupt

    def _fail(self, item: _Item, error: Exception) -> None:
        self._outbox.context_corrupt |= corrupts_context(error, hosted=self._hosted)
        if is_out_of_memory(error, hosted=self._hosted):
            item.handed_back = (End.OUT_OF_MEMORY, Failure.of(error), 0.0)
        else:
            item.error = (error, error.__traceback__)

    def _run_alone(self, group: Sequence[_Item]) -> None:
        for item in group:
            item.handed_back = (End.RUN_ALONE, None, 0.0)


def _arguments(task: Any, request: Any, args: Sequence[Any]) -> Sequence[Any]:
    return errbacks.read_arguments(task, args) if request.get(headers.ERRBACK) else args


def _release_frames(error: BaseException | None) -> None:
    """Their variables may be tensors that the next call needs the memory of."""
    for _ in range(8):
        if error is not None:
            traceback.clear_frames(error.__traceback__)
            error = error.__cause__ or error.__context__


def undeclared(kind: str, name: str) -> ConfigurationError:
    return ConfigurationError(
        f"Importing the app did not declare the {kind} {name!r}. A runner is a new process, so "
        f'@gpu_{kind} must run on import: not inside a test, or under `if __name__ == "__main__"`.'
    )


class _Stop(BaseException):
    """Not an Exception, so that the task's own handlers let it through."""
