"""Times the commands that need no worker: python -m benchmarks.commands_alone ROWS

The history has ROWS attempts over 20 days, with 10 projects, 20 models and 2 lanes. The simulator's trace has
a hundredth as many tasks.
"""

import contextlib
import os
import random
import sys
import time

from celery_gpu.history.database import Database
from celery_gpu.history.location import locate
from celery_gpu.testing import Cluster
from tests.history.support import row

from .commands import stopwatch

SPAN = 20 * 86400
STEP = 10_000


def fill_history(rng, rows):
    first, spent = time.time() - SPAN, 0.0
    with contextlib.closing(Database(locate(os.environ["CELERY_GPU_DATABASE_URL"], None))) as database:
        for start in range(0, rows, STEP):
            batch = [
                row(
                    task_id=f"{rng.getrandbits(128):032x}",
                    project=f"p{rng.randrange(10)}",
                    model=f"m{rng.randrange(20)}",
                    lane=rng.choice(("realtime", "batch")),
                    ended_at=first + SPAN * number / rows,
                )
                for number in range(start, min(rows, start + STEP))
            ]
            began = time.perf_counter()
            database.append("timing", start + 1, batch, [])
            spent += time.perf_counter() - began
    print(f"Writing the history: {spent / rows * 1e6:.0f} µs a row")


def main(rows):
    rng = random.Random(0)
    with Cluster("tests.cli.fleet", env={"FLEET_MODELS": "1", "CELERY_GPU_HISTORY": "on"}) as cluster:
        fill_history(rng, rows)
        trace = cluster.folder / "trace.csv"
        tasks = (f"{number},m{rng.randrange(20)},1,6GB,5\n" for number in range(rows // 100))
        trace.write_text("at_s,model,run_s,vram,load_s\n" + "".join(tasks))
        show = stopwatch(cluster)
        for command in (
            "history --since 1d", "history", "history --by project,model,lane", "history --id 7f3a",
            "history prune --older-than 1{}d",
            "run --vram 1GB -- true", "estimate HuggingFaceTB/SmolLM2-135M-Instruct",
            f"simulate {trace} --gpus 4x24GiB",
        ):  # fmt: skip
            show(command)


if __name__ == "__main__":
    main(int(sys.argv[1]))
