import celery_gpu
from celery_gpu.testing import wait_until


def worker_status(app):
    """Of the only worker. It may have yet to announce itself."""

    def answer():
        return next((each for each in celery_gpu.status(app, 10)["workers"] if each["answering"]), None)

    return wait_until(answer, what="the worker's status")
