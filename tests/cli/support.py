import json

from celery.bin.celery import celery
from click.testing import CliRunner

import celery_gpu

APP = "tests.cli.app"
LANES = ("-Q", "realtime,interactive,batch,celery")


def gpu(*words, status=0):
    """A command's output. It runs in this process, which saves most of a second."""
    done = CliRunner().invoke(celery, ["-A", APP, "gpu", *words], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.stdout if "--json" in words else done.output


def gpu_json(*words, status=0):
    return json.loads(gpu(words[0], "--json", *words[1:], status=status))


def steer(*words, status=0):
    return gpu(*words, "--timeout", "20", status=status)


def worker_status(setup):
    [worker] = celery_gpu.status(setup.app, 20)["workers"]
    return worker


def resident(setup):
    return {each["name"]: each for device in worker_status(setup)["devices"] for each in device["models"]}


def why(setup, result):
    return celery_gpu.why(setup.app, result.id, 20)
