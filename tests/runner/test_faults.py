"""Which errors are the device's. The libraries' classes and words are copied from their sources."""

import ctypes
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import redis
from celery.exceptions import Retry

from celery_gpu import ServerError, ServerRefused
from celery_gpu.runner.faults import asked_for, corrupts_context, is_out_of_memory
from celery_gpu.testing import OutOfMemoryError
from celery_gpu.units import GIB

from ..harness import missing

ONNX = "onnxruntime.capi.onnxruntime_pybind11_state"
NO_MEMORY = [
    ("torch.OutOfMemoryError", "CUDA out of memory. Tried to allocate 2.50 GiB. GPU 0 has", 2.5 * GIB),
    ("torch.AcceleratorError", "CUDA error: out of memory", 0),
    ("", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", 0),
    ("", "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", 0),
    ("", "CUDA driver error: out of memory", 0),
    ("", "CUDNN_STATUS_EXECUTION_FAILED_CUDA_DRIVER\nCUDA ran out of memory outside PyTorch's allocator.", 0),
    ("", "Triton Error [CUDA]: out of memory", 0),
    ("", "CUDA failed with error out of memory", 0),
    ("", f"The following operation failed in the TorchScript interpreter.{' ' * 9000}CUDA out of memory.", 0),
    ("tensorflow.python.framework.errors_impl.ResourceExhaustedError", "OOM when allocating tensor with", 0),
    (
        "jax.errors.JaxRuntimeError",
        "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 64 bytes.",
        64,
    ),
    (f"{ONNX}.Fail", "Failed to allocate memory for requested buffer of size 4096", 4096),
    (f"{ONNX}.Fail", "CUDA failure 2: out of memory ; GPU=0", 0),
    ("cupy.cuda.memory.OutOfMemoryError", "Out of memory allocating 8,000,000 bytes (allocated so far", 8e6),
]
SPOILT = [
    ("torch.AcceleratorError", "CUDA error: device-side assert triggered"),
    ("", "CUDA failed with error unspecified launch failure"),
    (f"{ONNX}.Fail", "CUDA failure 719: unspecified launch failure ; GPU=0"),
    ("", "CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error"),  # 226
    ("", "CUDA error: operation not supported on global/shared address space"),  # 717
    ("", "CUDA error: tensor memory not completely freed"),  # 721
    ("", "CUDA error: the MPS client has been terminated by the server"),  # 810
    ("jax.errors.JaxRuntimeError", "INTERNAL: Failed to launch: CUDA_ERROR_ILLEGAL_ADDRESS"),
]


def from_library(name, text):
    """Without a class's name, a RuntimeError that native code raises."""
    module, _, kind = name.rpartition(".")
    if name:
        return type(kind, (Exception,), {"__module__": module})(text)
    with pytest.raises(RuntimeError) as caught:
        ctypes.pythonapi.PyErr_SetString(ctypes.py_object(RuntimeError), text.encode())
    return caught.value


def raised(error, cause=None):
    try:
        raise error from cause
    except Exception:
        return error


@pytest.fixture
def context(monkeypatch):
    def synchronize():
        if not cuda.works:
            raise RuntimeError

    cuda = SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize, works=True)
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    return cuda


@pytest.mark.parametrize(("name", "text", "asked"), NO_MEMORY, ids=range(len(NO_MEMORY)))
def test_each_librarys_lack_of_memory_is_recognised_but_not_a_quotation_of_it(name, text, asked):
    error = from_library(name, text)
    assert is_out_of_memory(error) and is_out_of_memory(raised(RuntimeError("generation failed"), error))
    assert asked_for(text) == asked
    assert not corrupts_context(error)
    assert not is_out_of_memory(raised(RuntimeError(text)))


@pytest.mark.parametrize(("name", "text"), SPOILT)
def test_with_no_context_to_ask_a_librarys_words_decide(name, text):
    error = from_library(name, text)
    assert corrupts_context(error) and not is_out_of_memory(error)
    assert not corrupts_context(raised(RuntimeError(text)))


def test_other_errors_are_not_the_devices():
    with pytest.raises(ValueError) as caught:
        int("CUDA out of memory after a device-side assert")
    others = [
        caught.value,
        redis.OutOfMemoryError("command not allowed when used memory > 'maxmemory'."),
        from_library("google.genai.errors.ClientError", "429 RESOURCE_EXHAUSTED. Out of memory quota."),
        from_library("", "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED"),
        type("OutOfMemoryError", (RuntimeError,), {})("The search index is full."),
        from_library("", "Caught RuntimeError in DataLoader worker process 0. CUDA out of memory"),
        ServerRefused("Can't parse 'CUDA out of memory'", 400),
    ]
    assert not any(is_out_of_memory(error) or corrupts_context(error) for error in others)


def test_model_servers_and_simulated_cards_are_believed():
    assert is_out_of_memory(OutOfMemoryError("CUDA out of memory."))
    assert is_out_of_memory(ExceptionGroup("tasks", [KeyError(), OutOfMemoryError("CUDA out of memory.")]))
    assert is_out_of_memory(ServerRefused("vLLM answered with 500: CUDA out of memory.", 500))
    assert is_out_of_memory(ServerError("ComfyUI failed at node 3: torch.OutOfMemoryError: Allocation on"))
    through_a_client = from_library("openai.InternalServerError", "Error code: 500 - CUDA out of memory.")
    through_a_client.status_code = 500
    assert [is_out_of_memory(through_a_client, hosted=hosted) for hosted in (True, False)] == [True, False]


def test_the_context_has_the_last_word(context):
    assert not corrupts_context(from_library("", "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED"))
    context.works = False
    assert corrupts_context(raised(ValueError("no output"))) and corrupts_context(Retry())


DRIVER = """
#include <stdlib.h>
static int current;
int cuDeviceGetCount(int *count) { *count = 2; return atoi(getenv("STARTED")) ? 0 : 3; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDevicePrimaryCtxGetState(int device, int *flags, int *active) { *active = device; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { if (!device) abort(); return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
int cuCtxPushCurrent_v2(void *context) { current++; return 0; }
int cuCtxPopCurrent_v2(void **context) { current--; return 0; }
int cuCtxSynchronize(void) { return current == 1 ? atoi(getenv("STATUS")) : 201; }
"""
ASK = """
import ctypes, os
from celery_gpu.core.torch_memory import context_works
answers = [context_works()]
driver = ctypes.CDLL("libcuda.so.1")
for os.environ["STARTED"], os.environ["STATUS"] in [("0", "0"), ("1", "0"), ("1", "900"), ("1", "719")]:
    answers.append(context_works())
print(answers)
"""


def test_without_pytorch_the_driver_is_asked_but_never_loaded_or_started(tmp_path):
    if not shutil.which("cc"):
        missing("A C compiler")
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "STARTED": "1", "STATUS": "0"}
    said = subprocess.check_output([sys.executable, "-c", ASK], env=env, text=True)
    assert said.strip() == "[None, None, True, True, False]"
