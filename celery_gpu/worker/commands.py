"""The remote commands: `celery inspect gpu_status`, `celery control gpu_load MODEL` and the rest.

The `celery` command imports this to learn the names, so the worker's code is imported on use.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from celery.worker import control

from ..broker import revokes
from ..compat.worker import after_command, extend_active_queues
from ..core.lanes import queue_name
from ..errors import GpuError
from ..models.registry import get_model, known_names, resolve_model
lazy from .telemetry.status import report
lazy from .telemetry.why import held, start_estimate

if TYPE_CHECKING:
    from .core.core import Core
    from .engine import Engine

_control: Any = control
_ANSWER_WITHIN = 1.0  # Celery's own thread waits meanwhile


def _engine_of(panel: Any) -> Engine | None:
    engine: Engine | None = getattr(panel.consumer.controller, "gpu", None)
    return engine


def _on_gpu_thread(panel: Any, action: Callable[[Core], Any], late: str = "") -> Any:
    """None from a worker that takes no GPU tasks."""
    if not (engine := _engine_of(panel)):
        return None
    try:
        return engine.ask(action).result(_ANSWER_WITHIN)
    except GpuError as error:
        return {"error": str(error), "type": type(error).__name__}
    except TimeoutError:
        return {"ok": late} if late else {"error": "Its GPU thread is busy.", "type": TimeoutError.__name__}


def _steer(panel: Any, name: str, *args: object) -> Any:
    def act(core: Core) -> dict[str, str]:
        return {"ok": getattr(core.controls, name)(*map(str, args))}

    answer = _on_gpu_thread(panel, act, "its GPU thread is busy, and will do it next")
    return answer or {"ok": "it takes no GPU tasks"}


def _exact(model: str, *, every_variant: bool) -> str:
    """On Celery's thread, since listing variants may be slow. With `switch`, all of them are one resident."""
    declared = get_model(model)
    whole = ":" not in model and (every_variant or not declared.takes_variant)
    return declared.name if whole else resolve_model(model)


def _for_model(name: str, help_text: str, *, every_variant: bool = False) -> None:
    def command(panel: Any, model: str = "", ticket: str = "", **_: Any) -> Any:
        try:
            exact = _exact(str(model), every_variant=every_variant) if _engine_of(panel) else model
            return _steer(panel, name, exact, *[ticket] * (name == "reload"))
        except GpuError as error:
            return {"error": str(error)}

    _control.control_command(name=f"gpu_{name}", args=[("model", str)], signature="<model>", help=help_text)(
        command
    )


_for_model("load", "Load a model without a task.")
_for_model("unload", "Unload a model, once its running tasks have ended.", every_variant=True)
_for_model("reload", "Load a model's new weights in place of the old.", every_variant=True)
_for_model("pin", "Load a model, and never evict it.")
_for_model("unpin", "Let a model be evicted again.")


@_control.control_command(args=[("device", str)], signature="[device]")  # type: ignore[untyped-decorator]
def gpu_drain(panel: Any, device: str = "", **_: Any) -> Any:
    """Finish the running GPU tasks, take no more, and free one device, or all."""
    return _steer(panel, "drain", device)


@_control.control_command(args=[("device", str)], signature="[device]")  # type: ignore[untyped-decorator]
def gpu_resume(panel: Any, device: str = "", **_: Any) -> Any:
    """Take GPU tasks again after gpu_drain."""
    return _steer(panel, "resume", device)


@_control.control_command(args=[("size", str), ("device", str)], signature="<size> [device]")  # type: ignore[untyped-decorator]
def gpu_budget(panel: Any, size: str = "", device: str = "", **_: Any) -> Any:
    """Change the memory budget of one device, or of all."""
    return _steer(panel, "budget", size, device)


@_control.inspect_command()  # type: ignore[untyped-decorator]
def gpu_status(panel: Any, models: bool = True, **_: Any) -> Any:
    """Devices, models and reasons for waiting."""
    return _on_gpu_thread(
        panel, lambda core: report(core, panel.consumer.controller.gpu.recorder, models=models)
    )


@_control.inspect_command(args=[("task_id", str), ("queue", str)], signature="<task_id> [queue]")  # type: ignore[untyped-decorator]
def gpu_why(panel: Any, task_id: str = "", queue: str = "", ahead: int = 0, **_: Any) -> Any:
    """Whether this worker has a task, and what a queue waits for."""
    answer = _on_gpu_thread(
        panel,
        lambda core: {
            "held": held(core, task_id),
            "outlook": queue and start_estimate(core, panel.app.tasks, queue, ahead),
        },
    )
    if answer and "outlook" in answer:  # the forecast is played out here, while the GPU thread goes on
        answer["outlook"] = answer["outlook"]() if queue else None
    return answer


def _lane_queues(panel: Any) -> list[dict[str, Any]]:
    if not (engine := _engine_of(panel)):
        return []
    keys = ((lane, name) for name in known_names() for lane in engine.settings.lanes)
    served = (key for key in keys if engine.selection.serves(*key))
    return [panel.app.amqp.queues.for_gpu(queue_name(*key)).as_dict(recurse=True) for key in served]


def _keep_revoke(panel: Any, arguments: dict[str, Any]) -> None:
    """For a sender without the plugin."""
    if (engine := _engine_of(panel)) and not arguments.get(revokes.RECORDED):
        with panel.app.connection_or_acquire() as connection:
            revokes.record(connection, engine.settings, arguments)


extend_active_queues(_lane_queues)
for _name in revokes.COMMANDS:
    after_command(_name, _keep_revoke)
