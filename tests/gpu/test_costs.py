"""These report what things cost on this card. No time is asserted."""

import json
import statistics
import subprocess
import sys
import time

import pytest

import celery_gpu


def test_the_cost_of_a_context_is_reported(card, report):
    card.wait_until_empty()
    command = [sys.executable, "-m", f"{__package__}.context_cost", card.setting]
    steps = json.loads(subprocess.check_output(command, timeout=60))
    lines = [f"{step:20} {cost['mib']:5} MiB in all {cost['seconds']:6.2f} s" for step, cost in steps.items()]
    report(
        "A process's first uses", [*lines, f"{card.device.context // 2**20} MiB is reserved for a context"]
    )
    assert steps["import torch"]["mib"] < 64, "importing PyTorch must create no context, or forks would fail"


@pytest.mark.parametrize("preload", ["torch", None], ids=["torch preloaded", "by default"])
def test_the_cost_of_a_runners_start_is_reported(start, card, report, preload):
    tasks = start(preload).tasks
    lines, runners = [], set()
    for number in range(1, 5):
        sent = time.time()
        times = tasks.load_times.delay().get(40)
        runners.add(times["pid"])
        lines.append(
            f"load {number}: {times['entered'] - sent:6.3f} s from sending to the loader, "
            f"{times['imported'] - times['entered']:6.3f} s to import torch, "
            f"{times['ready'] - times['imported']:6.3f} s for a context"
        )
        card.wait_until_empty()
    settings = f"gpu_preload_imports=[{preload!r}]" if preload else "default settings"
    report(f"A runner's start with {settings}", lines)
    assert len(runners) == 4


def test_the_cost_of_a_swap_from_ram_is_reported(start, report):
    tasks, swaps = start().tasks, []
    bare = min(tasks.bare_upload.delay().get(40) for _ in range(3))
    for model in ("linear-kept", "attention-kept") * 4:
        sent = time.time()
        swaps.append(tasks.started_at.apply_async(model=model).get(40) - sent)
    usual = statistics.median(swaps[2:])
    lines = [
        f"{bare:6.3f} s for a bare .to(device)",
        f"{usual:6.3f} s from sending to the start: {usual / bare:.2f}x",
    ]
    report(
        "A swap between two models in RAM", [*lines, f"{swaps[0]:6.3f} s the first time, with its reading"]
    )
    assert len(celery_gpu.status(tasks.answer.app, 10)["workers"][0]["ram"]["copies"]) == 2
