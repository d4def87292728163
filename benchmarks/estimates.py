"""Estimates beside measurements, for six real models.

    python -m benchmarks.estimates                  # on a GPU that can reach the Hub
    python -m benchmarks.estimates --prepare DIR    # with the Hub: saves configurations and estimates
    python -m benchmarks.estimates --from DIR       # with a GPU: needs no network
    python -m benchmarks.estimates --device cpu     # with no GPU: measures resident memory

Memory doesn't depend on the weights' values, so each model is its real architecture with random weights.
Nothing else may use the card meanwhile, since the driver's figure is for the whole of it.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

MIB = 2**20
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": "encode",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "encode",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "generate",
    "google/vit-base-patch16-224": "classify",
    "openai/whisper-small": "transcribe",
    "facebook/bart-large-mnli": "encode",
}
NEW_TOKENS = 16


def prepare(folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    from celery_gpu.sizing import estimate, workloads

    cases = []
    for name, workload in MODELS.items():
        result = estimate(name)
        fields = ("kind", "dtype", "context", "parts", "weights", "total")
        cases.append(
            {
                "name": name,
                "workload": workload,
                "batch": workloads.BATCH,
                "beams": workloads.BEAMS,
                "estimate": {field: getattr(result, field) for field in fields},
                "config": json.loads(Path(hf_hub_download(name, "config.json")).read_text()),
            }
        )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "models.json").write_text(json.dumps(cases, indent=1))


def _tokens(model: Any, *shape: int) -> Any:
    import torch

    return torch.randint(5, model.config.vocab_size, shape, device=model.device)


def _noise(model: Any, *shape: int) -> Any:
    import torch

    return torch.randn(shape, device=model.device, dtype=model.dtype)


def encode(model: Any, case: dict[str, Any]) -> str:
    batch, length = case["batch"], case["estimate"]["context"]
    tokens = _tokens(model, batch, length)
    mask = tokens.new_ones(tokens.shape)
    mask[1:, -8:] = 0  # padding, as in a real batch
    if model.config.is_encoder_decoder:
        tokens[:, -9] = model.config.eos_token_id  # where BART's classifier looks
    model(input_ids=tokens, attention_mask=mask)
    return f"{batch} x {length} tokens"


def generate(model: Any, case: dict[str, Any]) -> str:
    length = case["estimate"]["context"]
    prompt = _tokens(model, 1, length - NEW_TOKENS)
    model.generate(prompt, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
    return f"{length:,} tokens"


def classify(model: Any, case: dict[str, Any]) -> str:
    side = model.config.image_size
    model(pixel_values=_noise(model, case["batch"], 3, side, side))
    return f"{case['batch']} images"


def transcribe(model: Any, case: dict[str, Any]) -> str:
    from transformers import GenerationMixin

    # Whisper's own generate() wraps this one in steps that need a tokenizer's tables.
    sound = _noise(model, 1, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    GenerationMixin.generate(model, sound, num_beams=case["beams"], min_length=100, max_length=100)
    return f"30 s, {case['beams']} beams"


WORKLOADS: dict[str, Callable[[Any, dict[str, Any]], str]] = {
    each.__name__: each for each in (encode, generate, classify, transcribe)
}


def measure(case: dict[str, Any], device: str, model_class: Any) -> dict[str, Any]:
    import torch

    def used() -> int:
        if device == "cpu":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        return int(total - free)

    torch.zeros(1, device=device)  # creates the context
    before = used()
    with torch.device(device):
        config = model_class.config_class.from_dict(case["config"])
        model = model_class._from_config(config, dtype=getattr(torch, case["estimate"]["dtype"])).eval()
    with torch.inference_mode():
        for _ in range(1 if device == "cpu" else 3):
            workload = WORKLOADS[case["workload"]](model, case)
    result = {"workload": workload, "weights": model.get_memory_footprint(), "peak": used() - before}
    if device == "cpu":
        return result | {"device": "CPU (resident memory)"}
    reserved = torch.cuda.max_memory_reserved()
    return result | {
        "peak": result["peak"] + reserved - torch.cuda.memory_reserved(),
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": reserved,
        "device": torch.cuda.get_device_name(),
    }


def _serve(case: dict[str, Any], device: str, parent: Connection) -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    model_class = getattr(transformers, case["config"]["architectures"][0])
    parent.recv()
    try:
        parent.send(measure(case, device, model_class))
    except Exception:
        parent.send({"error": traceback.format_exc()})
    parent.recv()


def measure_together(cases: list[dict[str, Any]], device: str) -> list[dict[str, Any]]:
    """The processes import at once and measure in turn. None ends early: a driver shows that late."""
    spawn = multiprocessing.get_context("spawn")
    pipes, processes = [], []
    for case in cases:
        mine, theirs = spawn.Pipe()
        processes.append(spawn.Process(target=_serve, args=(case, device, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        pipes.append(mine)
    results = []
    for case, pipe in zip(cases, pipes, strict=True):
        try:
            pipe.send(None)
            results.append(pipe.recv())
        except EOFError, OSError:
            results.append({"error": "Its process died."})
        print(f"{case['name']}: {results[-1].get('error', 'measured')}", file=sys.stderr)
    for process in processes:
        process.terminate()
        process.join()
    return results


def report(cases: list[dict[str, Any]]) -> None:
    print("| Model | Workload | Weights: estimated, measured | Peak: estimated | Peak: measured | Ratio |")
    print("|---|---|--:|--:|--:|--:|")
    for case in cases:
        estimate, measured = case["estimate"], case["measured"]
        cells = [case["name"].partition("/")[2], f"{measured['workload']}, {estimate['dtype']}"]
        cells += [f"{estimate['weights'] / MIB:,.0f}, {measured['weights'] / MIB:,.0f} MiB"]
        cells += [f"{size / MIB:,.0f} MiB" for size in (estimate["total"], measured["peak"])]
        print(f"| {' | '.join(cells)} | {estimate['total'] / measured['peak']:.2f} |")
    print("\nOn", ", ".join({case["measured"]["device"] for case in cases}) or "nothing")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    step = parser.add_mutually_exclusive_group()
    step.add_argument("--prepare", type=Path, metavar="DIR")
    step.add_argument("--from", dest="prepared", type=Path, metavar="DIR")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--only", default="", metavar="TEXT", help="the models with this in their name")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    options = parser.parse_args()
    if options.prepare:
        prepare(options.prepare)
        return
    with tempfile.TemporaryDirectory() as scratch:
        if not options.prepared:
            prepare(Path(scratch))
        cases = json.loads(Path(options.prepared or scratch, "models.json").read_text())
    cases = [case for case in cases if options.only.lower() in case["name"].lower()]
    if options.device == "cuda":
        results = measure_together(cases, "cuda")
    else:
        results = [measure_together([case], "cpu")[0] for case in cases]
    rows = [case | {"measured": result, "config": None} for case, result in zip(cases, results, strict=True)]
    report([row for row in rows if "error" not in row["measured"]])
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    sys.exit(any("error" in result for result in results))


if __name__ == "__main__":
    main()
