"""Tasks under Sentry and OpenTelemetry, which are set up in each runner as the manual advises."""

import contextvars
import time

import sentry_sdk
from celery import Celery, Task, signals
from opentelemetry import trace
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.transport import Transport

import celery_gpu
from celery_gpu import gpu_model, gpu_task

from .journal import note, wait_at

app = celery_gpu.install(Celery("traced"))
left_behind = contextvars.ContextVar("left_behind", default=None)


class Events(Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            text = event.get("message") or event["exception"]["values"][-1]["value"]
            note("sentry", text=text, tags=event.get("tags", {}))


class Spans(SpanProcessor):
    def on_end(self, span):
        links = [link.context.span_id for link in span.links]
        parent = span.parent and span.parent.span_id
        task_id = span.attributes.get("messaging.message.id")
        note("span", name=span.name, id=span.context.span_id, parent=parent, links=links, task_id=task_id)


@signals.worker_process_init.connect
def start_tracing(**_):
    sentry_sdk.init(
        "http://key@127.0.0.1/1",
        transport=Events,
        default_integrations=False,
        integrations=[CeleryIntegration()],
    )
    provider = TracerProvider()
    provider.add_span_processor(Spans())
    trace.set_tracer_provider(provider)
    CeleryInstrumentor().instrument()


@gpu_model(vram="1GB")
def watched(device):
    sentry_sdk.set_tag("loader", "set")


@gpu_task(name="traced.hold", model=watched)
def hold(model, gate):
    note("holding", gate=gate)
    wait_at(gate)
    time.sleep(0.02)  # behind a task that is known to be short, the next would be claimed early


class Tagging(Task):
    def before_start(self, task_id, args, kwargs):
        sentry_sdk.set_tag("hook", args[0])


@gpu_task(name="traced.tag", model=watched, batch_size=8, base=Tagging)
def tag(model, words):
    name = " ".join(words)
    note("batch", words=words, found=left_behind.get())
    left_behind.set(name)
    sentry_sdk.set_tag("function", name)
    sentry_sdk.get_current_scope().set_tag("current", name)
    with trace.get_tracer(__name__).start_as_current_span(name):
        sentry_sdk.capture_message(name)
    if "bad" in words:
        raise ValueError("a bad word")
    return words


@gpu_task(name="traced.report", model=watched)
def report(model, text):
    sentry_sdk.capture_message(text)
    sentry_sdk.set_tag("report", text)
    return left_behind.get()
