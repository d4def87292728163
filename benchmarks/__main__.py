"""Race celery_gpu against each good way of doing the same job with Celery alone."""

import argparse
import importlib.util
import math
import random
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from celery_gpu.errors import GpuError, suggest

from . import chart, hardware, minilm, race, results, swap, workloads
from .contestants import CONTESTANTS
from .hardware import Hardware, in_fresh_process
from .results import Result
from .workloads import RAM_RACES, WORKLOADS, Workload

RACES = (*WORKLOADS, *(f"{name}-ram" for name in RAM_RACES), "minilm", "swap")


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a number above zero")
    return float(text)


def count(text: str) -> int:
    return int(positive(str(int(text))))


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("races", nargs="*", type=str.lower, metavar="RACE", help=f"{', '.join(RACES)} (default: all)")
    add("--seeds", nargs="+", type=int, default=[1, 2, 3], help="figures are averaged (default: 1 2 3)")
    add("--only", nargs="+", type=str.lower, choices=CONTESTANTS, default=list(CONTESTANTS))
    add("--jobs", type=count, default=1, help="runs at a time, in simulated races that mostly sleep")
    add("--share", type=positive, default=1, help="send only this share of each race's requests")
    add("--timeout", type=positive, default=900, help="seconds a contestant has after the last request")
    add(
        "--trace",
        type=Path,
        help="for diffusion: a CSV file with at_s, model, lane, run_s (default: synthetic)",
    )

    group = parser.add_argument_group("hardware (default: a real GPU if there is one, and PyTorch)")
    mode = group.add_mutually_exclusive_group().add_argument
    mode("--simulated", action="store_true", help="simulated cards, even beside a GPU")
    mode("--real", action="store_true", help="PyTorch models on a GPU, or else stop")
    mode("--cpu", action="store_true", help="tiny PyTorch models on the CPU, to try the real races out")
    add = group.add_argument
    add(
        "--stretch",
        type=positive,
        default=5,
        help="real tasks and gaps are this many times longer (default: 5)",
    )
    add("--size", type=positive, help="scales real models and budgets (default: so that loads stretch too)")

    add = parser.add_argument_group("minilm").add_argument
    add("--random-weights", action="store_true", help="build the same architecture offline")
    add("--repeats", type=count, default=5, help="(default: 5)")

    add = parser.add_argument_group("output").add_argument
    add("--json", type=Path, metavar="FILE", help="save the results, after each race")
    add("--load", nargs="+", type=Path, metavar="FILE", help="show saved results, and run nothing")
    add("--chart", type=Path, metavar="FILE.svg", help="draw the leads")

    args = parser.parse_args(argv)
    for name in args.races:
        if name not in RACES:
            parser.error(f"there is no race named {name!r}. {suggest(name, RACES)}")
    for path in filter(None, (args.json, args.chart)):
        if not path.parent.is_dir():
            parser.error(f"{path} can't be written, since there is no folder {path.parent}.")
    if args.share > 1:
        parser.error("--share is at most 1, which is the whole race.")
    if args.load and args.races:
        parser.error("--load shows saved results. Leave out the races, or leave out --load to run them.")
    return args


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def choose_races(args: argparse.Namespace) -> list[str]:
    races = list(dict.fromkeys(args.races or RACES))
    for name in {"minilm", "swap"} & set(races) if not installed("sentence_transformers") else ():
        if args.races:
            raise ValueError(f"{name} needs: pip install sentence-transformers")
        print(f"Leaving out {name}, which needs: pip install sentence-transformers")
        races.remove(name)
    if {"swarm", "minilm"} & set(races) and "batches" in args.only and not installed("celery_batches"):
        raise ValueError("The rival in swarm and minilm needs: pip install --no-deps celery-batches")
    return races


def choose_hardware(args: argparse.Namespace, folder: Path) -> Hardware:
    devices = [] if args.simulated else hardware.find_devices(args.cpu)
    if args.real and not devices:
        raise ValueError("--real needs an NVIDIA GPU, and there is none. Try --cpu or --simulated.")
    if devices and not installed("torch"):
        if args.real or args.cpu:
            raise ValueError("Real models need: pip install torch")
        print("Using simulated cards. Real models on this GPU need: pip install torch")
    elif devices:
        return hardware.real(devices, folder, args.size or (1 / 128 if args.cpu else None), args.stretch)
    return Hardware()


def run_race(name: str, rounds: list[Workload], on: Hardware, args: argparse.Namespace) -> Result:
    method = [f"seeds {' '.join(map(str, args.seeds))}"]
    if not on.suits(rounds[0]):
        on = Hardware()
    rounds = [on.fit(workload.shortened(args.share)) for workload in rounds]
    first = rounds[0]
    kind = name.removesuffix("-ram")
    if kind == "diffusion":
        method.append(f"trace {args.trace.name}" if args.trace else "synthetic trace")
    if args.share < 1:
        method.append(f"the first {args.share:.0%} of the requests")
    if on.devices:
        method.append(f"sizes x{on.size:.2g}, budget {first.cards_mib[0]} MiB")
        method += [] if first.measures_overhead else [f"times x{on.stretch:g}"]
    about = f"{WORKLOADS[kind].__doc__}{', synthetic trace' * (kind == 'diffusion' and not args.trace)}"
    about += ", with models in RAM" * first.in_ram
    result = Result(name, about, on.label, ", ".join(method), list(first.metrics))

    names = [n for n in CONTESTANTS if n in args.only and CONTESTANTS[n](first, on.context_mib).applies()]
    pool = ThreadPoolExecutor(1 if on.devices or first.measures_overhead else args.jobs)
    try:
        runs = [
            (
                contestant,
                seed,
                pool.submit(in_fresh_process, race.run, contestant, workload, on, args.timeout),
            )
            for seed, workload in zip(args.seeds, rounds, strict=True)
            for contestant in names
        ]
        for contestant, seed, future in runs:
            try:
                figures = future.result()
                result.runs.setdefault(contestant, []).append(figures)
                news = ", ".join(results.format_figure(m, figures[m]) for m in first.metrics if m in figures)
            except Exception as error:  # the other contestants' figures are still worth having
                news = result.failures[contestant] = f"{type(error).__name__}: {error}"
            print(f"  {name}, seed {seed}, {contestant}: {news}", file=sys.stderr, flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    return result


def run_all(args: argparse.Namespace, folder: Path) -> Iterator[Result]:
    races = choose_races(args)
    trace = workloads.read_trace(args.trace) if args.trace else None
    on = choose_hardware(args, folder) if set(races) - {"minilm", "swap"} else Hardware()
    for name in races:
        if name == "minilm":
            device = (hardware.find_devices(args.cpu or args.simulated) or hardware.find_devices(cpu=True))[0]
            if args.real and not device.is_gpu:
                raise ValueError("--real needs an NVIDIA GPU, and there is none. Try --cpu.")
            sentences = math.ceil(minilm.SENTENCES * args.share)
            options = (sentences, args.repeats, args.random_weights, args.timeout)
            yield in_fresh_process(minilm.run, args.only, device, *options)
        elif name == "swap":
            yield swap.run(args.repeats)
        else:
            kind, rngs = name.removesuffix("-ram"), map(random.Random, args.seeds)
            rounds = [
                workloads.diffusion(r, trace) if kind == "diffusion" else WORKLOADS[kind](r) for r in rngs
            ]
            yield run_race(name, [replace(each, in_ram=kind != name) for each in rounds], on, args)


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 1 if the plugin had a fault or a contestant did not finish."""
    args, console, done = parse(argv), Console(width=None if sys.stdout.isatty() else 120), []
    try:
        with tempfile.TemporaryDirectory(prefix="bench-") as folder:
            saved = (result for path in args.load or () for result in results.read(path))
            for result in saved if args.load else run_all(args, Path(folder)):
                results.show(result, console)
                done.append(result)
                if args.json:
                    results.save(done, args.json)
        if args.chart:
            args.chart.write_text(chart.draw(done), encoding="utf-8")
    except (GpuError, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
    return 0 if all(result.clean for result in done) else 1


if __name__ == "__main__":
    sys.exit(main())
