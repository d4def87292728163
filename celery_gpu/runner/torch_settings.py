"""PyTorch's settings that belong to a process, and so neither travel with a copy nor leave with a model."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

_ATTENTION = ("flash", "mem_efficient", "math", "cudnn")
_REDUCTIONS = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)
# How each is read, and what it is right after the import.
_SETTINGS: dict[str, tuple[Callable[[Any], object], str]] = {
    "grad mode": (lambda torch: torch.is_grad_enabled(), "True"),
    "default dtype": (lambda torch: torch.get_default_dtype(), "torch.float32"),
    "default device": (lambda torch: torch.get_default_device(), "cpu"),
    "autocast": (lambda torch: any(map(torch.is_autocast_enabled, ("cpu", "cuda"))), "False"),
    "matmul precision": (lambda torch: torch.backends.cuda.matmul.fp32_precision in ("none", "ieee"), "True"),
    "cuDNN benchmark": (lambda torch: torch.backends.cudnn.benchmark, "False"),
    "cuDNN precision": (lambda torch: torch.backends.cudnn.conv.fp32_precision, "tf32"),
    "cuDNN determinism": (lambda torch: torch.backends.cudnn.deterministic, "False"),
    "use of cuDNN": (lambda torch: torch.backends.cudnn.enabled, "True"),
    "use of oneDNN": (lambda torch: torch.backends.mkldnn.enabled, "True"),
    "choice of attention kernels": (
        lambda torch: [getattr(torch.backends.cuda, f"{each}_sdp_enabled")() for each in _ATTENTION],
        "[True, True, True, True]",
    ),
    "reduction precision": (
        lambda torch: [getattr(torch.backends.cuda.matmul, each) for each in _REDUCTIONS],
        "[True, True, False]",
    ),
    "determinism": (lambda torch: torch.are_deterministic_algorithms_enabled(), "False"),
}


def current() -> dict[str, str]:
    if not (torch := sys.modules.get("torch")):
        return {name: default for name, (_, default) in _SETTINGS.items()}
    settings = {name: str(read(torch)) for name, (read, _) in _SETTINGS.items()}
    return settings | {"number of threads": str(torch.get_num_threads())}


def changed_since(before: Mapping[str, str]) -> str:
    """The name of one that differs, or nothing."""
    now = current()
    return next((name for name in before if now[name] != before[name]), "")
