"""Times turns and cancelling: python -m benchmarks.projects [redis | rabbitmq] [TASKS] [PROJECTS]"""

import contextlib
import statistics
import sys
import time

import celery_gpu
from celery_gpu.broker import open_admin
from celery_gpu.broker.amqp import messages, names
from celery_gpu.client.plugin import plugin_for
from celery_gpu.testing import Cluster
from tests.local.rabbitmq import LocalRabbitMQ

TASK_SECONDS = 0.05


def flood(app, count, projects):
    """Copies of a real message for each project, since sending so many takes minutes."""
    samples = {name: app.tasks["nap"].apply_async([TASK_SECONDS], project=name).id for name in projects}
    with contextlib.closing(open_admin(app, plugin_for(app).settings)) as admin:
        for name, sample in samples.items():
            ids = [f"{number:08}{sample[8:]}" for number in range(count // len(projects) - 1)]
            if admin.peek.sees_messages:
                message = admin.link.call("LINDEX", key := admin.server.list_of("batch.m0", name), 0)
                for start in range(0, len(ids), 5000):
                    copies = (message.replace(sample.encode(), i.encode()) for i in ids[start : start + 5000])
                    admin.link.call("LPUSH", key, *copies)
                admin.link.call("HINCRBY", admin.key("project_depths"), "batch.m0", len(ids))
                continue
            with admin._using() as link:
                queue = names.project_queue("batch.m0", name, {})
                raw = link.query_channel.basic_get(queue, no_ack=True)
                for each in (sample, *ids):
                    marks = {"id": each, "gpu_project": name, names.COPY: each}
                    receipt = link.publish(messages.copy(raw, marks), queue)
                link.confirm(receipt)


def newcomers(app, what):
    waits = []
    for number in range(10):
        time.sleep(0.013 * number)  # at different moments of the running task
        sent = time.time()
        waits.append(app.tasks["nap"].apply_async([0], project=f"new{number}").get(600) - sent)
    usual, worst = (seconds / TASK_SECONDS for seconds in (statistics.median(waits), max(waits)))
    print(f"A newcomer behind {what} starts after {usual:.1f} task lengths, and {worst:.1f} at worst")


def cancel(app, what, **filters):
    began = time.perf_counter()
    count = celery_gpu.cancel(app, **filters)
    print(f"Cancelling {count:,} tasks {what} takes {time.perf_counter() - began:.1f} s")


def main(broker="redis", tasks="100000", projects="1000"):
    tasks, many, env = int(tasks), [f"p{n}" for n in range(int(projects))], {"CELERY_GPU_HISTORY": "off"}
    with contextlib.ExitStack() as stack:
        if broker == "rabbitmq":
            env["CELERY_BROKER_URL"] = stack.enter_context(LocalRabbitMQ()).url
        cluster = stack.enter_context(Cluster("benchmarks.timed_app", env=env))
        app, nap = cluster.app, cluster.app.tasks["nap"]
        for project in (None, "flood"):
            began = time.perf_counter()
            for _ in range(1000):
                nap.apply_async([0], project=project, ignore_result=True)
            print(f"Sending with the project {project} takes {(time.perf_counter() - began) * 1000:.0f} µs")
        app.control.purge()
        flood(app, tasks, ["flood"])
        worker = cluster.start_worker("-P", "solo", "-Q", "batch")
        nap.apply_async([0], project="first").get(60)
        newcomers(app, f"{tasks:,} tasks of one project")
        cancel(app, "of one project", project="flood")
        if broker == "redis":
            worker.stop()
            flood(app, tasks, many)
            worker = cluster.start_worker("-P", "solo", "-Q", "batch")
            nap.apply_async([0], project="first").get(60)
            newcomers(app, f"{tasks:,} tasks of {len(many):,} projects")
            cancel(app, f"of {len(many):,} projects", task="nap")


if __name__ == "__main__":
    main(*sys.argv[1:])
