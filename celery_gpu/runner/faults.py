"""Telling from an exception what has happened to the device."""

import re
from collections.abc import Iterator

from celery.exceptions import MaxRetriesExceededError, TaskPredicate

from ..core.torch_memory import context_works
from ..units import parse_size

# Retry, Reject and Ignore are the task's own decisions, whatever error they quote.
_TASKS_OWN = (TaskPredicate, MaxRetriesExceededError)
_OUT_OF_MEMORY = re.compile(
    r"^(OutOfMemoryError|ResourceExhaustedError: .*(OOM|memory|alloc))"  # PyTorch and CuPy; TensorFlow
    r"|(CUDA|HIP)( error:| failed with error| failure \d+:)? out of memory"
    r"|CU(BLAS|DNN|SPARSE|SOLVER)_STATUS_ALLOC_FAILED|CUFFT_ALLOC_FAILED|CUDA_ERROR_OUT_OF_MEMORY"
    r"|cudaErrorMemoryAllocation"
    r"|^\w*RuntimeError: RESOURCE_EXHAUSTED"  # JAX; a remote API's quota error has the same code
    r"|RESOURCE_EXHAUSTED.*(memory|alloc)"
    r"|Failed to allocate memory",  # onnxruntime
    re.DOTALL,
)
_CORRUPT = re.compile(
    r"device-side assert|illegal memory access|an illegal instruction was encountered"
    r"|(CUDA|HIP) error: (misaligned address|unspecified launch failure|hardware stack error"
    r"|invalid program counter|the launch timed out|unknown error)|uncorrectable (ECC|NVLink) error"
    r"|CUDA_ERROR_(ASSERT|ILLEGAL_ADDRESS|ILLEGAL_INSTRUCTION|MISALIGNED_ADDRESS|LAUNCH_FAILED|ECC_UNCORRECTABLE)"
    r"|cudaError(Assert|IllegalAddress|IllegalInstruction|MisalignedAddress|LaunchFailure)"
    r"|CU(BLAS|DNN)_STATUS_EXECUTION_FAILED"
)
_ASKED_FOR = re.compile(r"(?:allocate|allocating|buffer of size) ([\d,.]+) ?([KMGT]i?B)?")


def describe(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    return not isinstance(error, _TASKS_OWN) and any(map(_OUT_OF_MEMORY.search, _texts(error, handled=False)))


def corrupts_context(error: BaseException) -> bool:
    """After these, every later CUDA call in the process fails."""
    seems_to = any(map(_CORRUPT.search, _texts(error, handled=True)))
    return seems_to and not (isinstance(error, _TASKS_OWN) and context_works())


def asked_for(text: str) -> int:
    """The bytes that an out-of-memory message says could not be had, or 0."""
    match = _ASKED_FOR.search(text)
    number = match[1].replace(",", "").rstrip(".") if match else ""
    return parse_size(number + (match[2] or "B")) if match and re.fullmatch(r"\d+(\.\d+)?", number) else 0


def _texts(error: BaseException | None, *, handled: bool) -> Iterator[str]:
    """Libraries wrap these errors. With `handled`, also those that were caught before `error` was raised."""
    for _ in range(8):
        if error is None:
            return
        yield f"{type(error).__name__}: {describe(error)[:2000]}"
        error = error.__cause__ or (error.__context__ if handled else None)
