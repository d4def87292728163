"""The time from sending a task to its start, when its pipeline has to be swapped in, on the CPU."""

import itertools
import time

from celery_gpu.testing import Cluster

from .results import Result

WARM_UP_ROUNDS = 2  # until the libraries are imported ahead of each load


def run(repeats: int) -> Result:
    about = "A swap to a real pipeline: from RAM, or by running its loader in a runner that has its imports"
    result = Result(
        "swap", about, "CPU", f"DistilBERT and BERT in turn, {2 * repeats} swaps", ["wait_mean_s"]
    )
    answers: dict[str, set[str]] = {}
    with Cluster("benchmarks.apps.swapping", cards=["1500MB"]) as cluster:
        cluster.start_worker("--loglevel=WARNING")
        start = cluster.app.tasks["start"]
        for way, turn, name in itertools.product(
            ("reload", "plugin"), range(-WARM_UP_ROUNDS, repeats), ("sentiment", "names")
        ):
            time.sleep(1)
            sent = time.time()
            started, answer = start.apply_async(["Ada loves Paris"], model=f"{way}-{name}").get(600)
            answers.setdefault(name, set()).add(answer)
            if turn >= 0:
                faults = len(answers[name]) - 1
                result.runs.setdefault(way, []).append({"wait_mean_s": started - sent, "faults": faults})
    return result
