"""These report what things cost on this card. No time is asserted."""

import json
import subprocess
import sys
import time

import pytest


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
