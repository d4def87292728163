"""Which imports can be done once, before the fork, instead of in every runner."""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Mapping

# Known to start no thread and no CUDA when imported. TensorFlow and JAX make no such promise.
_COMMON = frozenset(
    [
        "PIL",
        "accelerate",
        "diffusers",
        "huggingface_hub",
        "numpy",
        "pandas",
        "peft",
        "safetensors",
        "scipy",
        "sentence_transformers",
        "sklearn",
        "timm",
        "tokenizers",
        "torch",
        "torchaudio",
        "torchvision",
        "transformers",
    ]
)
_READ_ON_IMPORT = (
    "CUDA_", "DIFFUSERS_", "HF_", "HUGGINGFACE_", "MKL_", "NUMEXPR_", "OMP_", "OPENBLAS_", "PYTORCH_",
    "SENTENCE_TRANSFORMERS_", "TORCH_", "TRANSFORMERS_", "USE_", "XDG_",
)  # fmt: skip
_SET_BY_LIBRARIES = ("CUDA_MODULE_LOADING",)
_CUDA_NOT_INITIALIZED = 3


def is_common(module: str) -> bool:
    return module.partition(".")[0] in _COMMON


def common_imports() -> list[str]:
    """With their submodules, since transformers and its like import the costly parts on demand."""
    return [
        name
        for name, module in list(sys.modules.items())
        if is_common(name) and getattr(module, "__spec__", None)
    ]


def import_settings() -> Mapping[str, str]:
    """A loader that changes these means them to apply to its imports, which must then stay its own."""
    return {
        key: value
        for key, value in os.environ.items()
        if key.startswith(_READ_ON_IMPORT) and key not in _SET_BY_LIBRARIES
    }


def why_unsafe_to_fork() -> str:
    if threads := [
        t.name for t in threading.enumerate() if t is not threading.main_thread() and not t.daemon
    ]:
        return f"started a thread ({threads[0]})"
    return "started CUDA" if cuda_has_started() else ""


def cuda_has_started() -> bool:
    with contextlib.suppress(OSError, AttributeError):
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED)
    return False


def reseed() -> None:
    """Forks would otherwise all draw the same random numbers."""
    if random := sys.modules.get("numpy.random"):
        random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
