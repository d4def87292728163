"""Telling what has happened to the device.

Any error can quote a GPU's. So an error's words count only if it came from something that uses the device,
and the context has the last word on whether it is spoilt.
"""

import opcode
import re
from collections.abc import Iterator

from celery.exceptions import MaxRetriesExceededError, SoftTimeLimitExceeded, TaskPredicate

from ..core.torch_memory import context_works
from ..errors import ServerError
from ..units import parse_size

# Retry, Reject and Ignore are the task's own decisions, whatever error they quote.
_TASKS_OWN = (TaskPredicate, MaxRetriesExceededError)
_LIBRARIES = frozenset(
    {"torch", "triton", "tensorflow", "jax", "jaxlib", "onnxruntime", "ctranslate2", "cupy", "cupy_backends"}
    | {"cuda", "pycuda", "numba", "numba_cuda", "rmm", "tensorrt", "tensorrt_llm", "vllm", "bitsandbytes"}
)
_LIKE_PYTORCHS = ("OutOfMemoryError", "AcceleratorError")  # as simulated cards name theirs
_FROM_DATA_LOADER = "in DataLoader worker process"  # PyTorch raises again what the user's dataset raised
_RAISES = (opcode.opmap["RAISE_VARARGS"], opcode.opmap["RERAISE"])

_OUT_OF_MEMORY = re.compile(
    r"(^|torch\.(cuda\.)?)OutOfMemoryError"  # PyTorch and CuPy
    r"|^ResourceExhaustedError: .*(OOM|memory|alloc)"  # TensorFlow
    r"|(CUDA|HIP)(( driver)? error:| failed with error| failure \d+:|\]:| ran)? out of memory"
    r"|(cuda|hip)Malloc failed: out of memory"  # llama.cpp
    r"|CU(BLAS|DNN|SPARSE|SOLVER)_STATUS_ALLOC_FAILED|CUFFT_ALLOC_FAILED|DEVICE_ALLOCATION_FAILED"
    r"|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|hipErrorOutOfMemory"
    r"|^(Jax|Xla)RuntimeError: RESOURCE_EXHAUSTED|RESOURCE_EXHAUSTED.*(memory|alloc)"
    r"|Failed to allocate memory",  # onnxruntime
    re.DOTALL,
)
# What cudaGetErrorString says of each error that lasts until the process ends, and then their names.
_CORRUPT = re.compile(
    r"device-side assert|illegal memory access|an illegal instruction was encountered|misaligned address"
    r"|unspecified launch failure|hardware stack error|invalid program counter|the launch timed out"
    r"|uncorrectable (ECC|NVLink) error|Invalid access of peer GPU memory|on global/shared address space"
    r"|tensor memory not completely freed|MPS client has been terminated|in external entity outside of CUDA"
    r"|(CUDA|HIP)(( driver)? error:| failed with error| failure \d+:|\]:) unknown error"
    r"|(CUDA_ERROR_|cudaError)(?i:assert|illegal|misaligned|launch_?(fail|timeout)|(ecc|nvlink)_?uncorrectable"
    r"|contained|hardware_?stack|invalid_?(pc|address_?space)|tensor_?memory_?leak|mps_?client_?terminated)"
    r"|CU(BLAS|DNN)_STATUS_EXECUTION_FAILED"
)
_ASKED_FOR = re.compile(r"(?:allocate|allocating|buffer of size) ([\d,.]+) ?([KMGT]i?B)?")


def describe(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return type(error).__name__


def is_out_of_memory(error: BaseException, *, hosted: bool = False) -> bool:
    """`hosted` is for a task whose model is in a server, which it may call with any client."""
    return not isinstance(error, _TASKS_OWN) and any(
        (_is_from_device(each) or _is_from_server(each, hosted)) and _OUT_OF_MEMORY.search(_text(each))
        for each in _chain(error, handled=False)
    )


def corrupts_context(error: BaseException, *, hosted: bool = False) -> bool:
    """Whether every later CUDA call will fail, in this process or in its server."""
    # After a time limit, asking could mean waiting for the very kernel that overran.
    works = None if isinstance(error, SoftTimeLimitExceeded) else context_works()
    return works is False or any(
        (_is_from_server(each, hosted) or (works is None and _is_from_device(each)))
        and _CORRUPT.search(text := _text(each))
        and not _OUT_OF_MEMORY.search(text)  # which cuDNN also calls a failed execution
        for each in _chain(error, handled=True)
    )


def asked_for(text: str) -> int:
    """The bytes that an out-of-memory message says could not be had, or 0."""
    match = _ASKED_FOR.search(text)
    number = match[1].replace(",", "").rstrip(".") if match else ""
    return parse_size(number + (match[2] or "B")) if match and re.fullmatch(r"\d+(\.\d+)?", number) else 0


def _is_from_device(error: BaseException) -> bool:
    kind, last = type(error), error.__traceback__
    if _is_library(kind.__module__):
        return True
    if isinstance(error, RuntimeError) and kind.__name__ in _LIKE_PYTORCHS:
        return bool(re.match("CUDA|HIP", describe(error)))
    if _FROM_DATA_LOADER in describe(error)[:100]:
        return False
    if last is None or kind not in (RuntimeError, ValueError, MemoryError):  # what C++ exceptions become
        return False
    while last.tb_next:
        last = last.tb_next
    frame = last.tb_frame
    # Native code has no frame, so its error seems to come from its caller, but not from a `raise` there.
    native = last.tb_lasti < 0 or frame.f_code.co_code[last.tb_lasti] not in _RAISES
    if kind is ValueError:  # most quote an argument, but JAX reports a failed transfer with one
        return native and describe(error).startswith("RESOURCE_EXHAUSTED")
    return native or _is_library(frame.f_globals.get("__name__"))


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_from_server(error: BaseException, hosted: bool) -> bool:
    """A refusal with a status below 500 is about the request, and may quote it."""
    if isinstance(error, ServerError):
        return not 400 <= getattr(error, "status", 0) < 500
    status = getattr(error, "status_code", None) if hosted else None
    return isinstance(status, int) and status >= 500


def _text(error: BaseException) -> str:
    text = describe(error)  # TorchScript and TensorFlow put a long traceback before the cause
    return f"{type(error).__name__}: {text if len(text) < 4000 else f'{text[:2000]} {text[-2000:]}'}"


def _chain(error: BaseException | None, *, handled: bool, depth: int = 8) -> Iterator[BaseException]:
    """Libraries wrap these errors. With `handled`, also those that were caught before `error` was raised."""
    if error is None or not depth:
        return
    yield error
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for inner in (*members, error.__cause__ or (error.__context__ if handled else None)):
        yield from _chain(inner, handled=handled, depth=depth - 1)
