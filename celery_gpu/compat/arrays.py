"""Arrays, tensors, images and pydantic models in JSON. Each library is imported only when needed."""

import base64
import importlib.util
import json
import math
import sys
import threading
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from kombu.utils import json as typed_json

from .json_types import register

_TENSOR = "celery_gpu.tensor"
_TENSOR_TYPES = {
    1: "bool uint8 int8 float8_e4m3fn float8_e5m2",
    2: "uint16 int16 float16 bfloat16",
    4: "uint32 int32 float32",
    8: "uint64 int64 float64 complex64",
    16: "complex128",
}
_BYTES = {name: size for size, names in _TENSOR_TYPES.items() for name in names.split()}


class _Passing(threading.local):
    """Set while a worker reads a message for a runner: importing PyTorch would stall it for seconds."""

    on = False


passing = _Passing()


def register_types() -> None:
    register("numpy.ndarray", "celery_gpu.array", _from_array, _to_array)
    register("numpy.generic", "celery_gpu.scalar", _from_array, lambda fields: _to_array(fields)[()])
    register("torch.Tensor", _TENSOR, _from_tensor, _read_tensor)
    register("PIL.Image.Image", "celery_gpu.image", _from_image, _to_image)
    register("pydantic.main.BaseModel", None, _from_model)


def _text(data: Any) -> str:
    return base64.b64encode(data).decode()


def _bytes(text: str) -> bytearray:
    """Not bytes, or the array would be read-only."""
    return bytearray(base64.b64decode(text, validate=True))


def _library(module: str, value: str, package: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(f"Reading {value} needs {package} here too: pip install {package}") from error


def _from_array(array: Any) -> dict[str, Any]:
    numpy = sys.modules["numpy"]
    if array.dtype.hasobject:
        raise TypeError(
            f"An array of Python objects (dtype {array.dtype}) can't be sent. Give it a dtype of numbers or "
            "of fixed-length text, or send its tolist()."
        )
    if isinstance(array, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError("A masked array would lose its mask. Send its .data and its .mask.")
    dtype = numpy.lib.format.dtype_to_descr(array.dtype)
    if numpy.lib.format.descr_to_dtype(dtype) != array.dtype:
        raise TypeError(f"The dtype {array.dtype} is not one of NumPy's own. Convert it, or send a tensor.")
    return {"dtype": dtype, "shape": array.shape, "data": _text(numpy.asarray(array).tobytes())}


def _to_array(fields: dict[str, Any]) -> Any:
    numpy = _library("numpy", "an array", "numpy")
    dtype = numpy.lib.format.descr_to_dtype(_described(fields["dtype"]))
    return numpy.frombuffer(_bytes(fields["data"]), dtype).reshape(fields["shape"])  # which refuses objects


def _described(dtype: Any) -> Any:
    """JSON has made lists of the tuples in a structured dtype."""
    if isinstance(dtype, str):
        return dtype
    return [(_tuple(name), _described(kind), *map(tuple, shape)) for name, kind, *shape in dtype]


def _tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _from_tensor(tensor: Any) -> dict[str, Any]:
    torch, dtype = sys.modules["torch"], str(tensor.dtype).removeprefix("torch.")
    if dtype not in _BYTES or tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(
            f"Only a dense tensor of plain numbers can be sent. This is {tensor.dtype}, {tensor.layout}."
        )
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    data = flat.view(torch.uint8).numpy() if len(flat) else b""
    return {"dtype": dtype, "shape": list(tensor.shape), "data": _text(data)}


def _read_tensor(fields: dict[str, Any]) -> Any:
    """Checked here, where a bad one fails only its own task."""
    dtype, shape, data = fields["dtype"], fields["shape"], _bytes(fields["data"])
    sound = isinstance(shape, list) and len(shape) <= 64 and all(type(n) is int and n >= 0 for n in shape)
    if not (
        sound
        and dtype in _BYTES
        and len(data) == math.prod(shape) * _BYTES[dtype]
        and math.prod(filter(None, shape)) < 2**48
    ):
        raise ValueError(f"{len(data)} bytes are not a tensor of dtype {dtype!r:.40}, shape {shape!r:.80}.")
    if "torch" not in sys.modules and not importlib.util.find_spec("torch"):
        if "float8" in dtype or dtype == "bfloat16":  # which NumPy lacks
            _library("torch", f"a tensor of {dtype}", "torch")
        return _to_array(fields)
    return _PassingTensor(dtype, shape, data) if passing.on else _to_tensor(dtype, shape, data)


def _to_tensor(name: str, shape: list[int], data: bytearray) -> Any:
    torch = import_module("torch")
    dtype = getattr(torch, name)
    flat = torch.frombuffer(data, dtype=dtype).clone() if data else torch.empty(0, dtype=dtype, device="cpu")
    return flat.reshape(shape)


@dataclass(repr=False)
class _PassingTensor:
    """Becomes a tensor as the runner unpickles it."""

    dtype: str
    shape: list[int]
    data: bytearray

    def __reduce__(self) -> Any:
        return _to_tensor, (self.dtype, self.shape, self.data)

    def __json__(self) -> Any:
        return {"__type__": _TENSOR, "__value__": {**vars(self), "data": _text(self.data)}}


def _from_image(image: Any) -> dict[str, Any]:
    """Its pixels as they are: PNG takes far longer to write than to send, and lacks some modes."""
    image.load()  # which may change its mode
    fields = {"mode": image.mode, "size": image.size, "data": _text(image.tobytes())}
    if image.mode in ("P", "PA") and image.palette:
        fields["palette"] = image.getpalette(image.palette.mode), image.palette.mode
    info = {key: value for key, value in image.info.items() if isinstance(key, str) and _is_simple(value)}
    return fields | {"info": info}


def _is_simple(value: object) -> bool:
    return (
        all(map(_is_simple, value))
        if isinstance(value, tuple)
        else isinstance(value, str | bytes | int | float)
    )


def _to_image(fields: dict[str, Any]) -> Any:
    pillow, data = _library("PIL.Image", "an image", "pillow"), _bytes(fields["data"])
    if math.prod(map(int, fields["size"])) > 8 * len(data):  # Pillow would allocate it first
        raise ValueError(f"{len(data)} bytes are not an image of size {fields['size']!r:.80}.")
    image = pillow.frombytes(fields["mode"], tuple(fields["size"]), bytes(data))
    if "palette" in fields:
        image.putpalette(*fields["palette"])
    image.info = {key: _tuple(value) for key, value in fields.get("info", {}).items()}
    return image


def _from_model(model: Any) -> Any:
    """A dict, as with Celery's `pydantic=True`: a message must not choose which class is built."""
    return model.model_dump(mode="json", fallback=lambda value: json.loads(typed_json.dumps(value)))
