"""Copies of values that may hold NumPy arrays and PyTorch tensors, without importing either."""

import io
import pickle
import sys
from collections.abc import Mapping
from typing import Any

_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})


def plain(value: Any) -> Any:
    if type(value) in _SCALARS or not ("numpy" in sys.modules or "torch" in sys.modules):
        return value
    arrays = tuple(
        kind
        for module, name in (("numpy", "ndarray"), ("numpy", "generic"), ("torch", "Tensor"))
        if (kind := getattr(sys.modules.get(module), name, None))
    )
    return _convert(value, arrays)


def _convert(value: Any, arrays: tuple[Any, ...]) -> Any:
    if isinstance(value, arrays):
        listed = value.tolist()
        return _convert(listed, arrays) if getattr(value.dtype, "hasobject", False) else listed
    if isinstance(value, Mapping):
        return {_convert(key, arrays): _convert(item, arrays) for key, item in value.items()}
    if isinstance(value, list | tuple) and not _SCALARS.issuperset(map(type, value)):
        items = [_convert(item, arrays) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def private_copy[T](value: T) -> T:
    """A copy that shares no memory with `value`. What can't be pickled can't travel either, and is kept."""
    if type(value) in _SCALARS:
        return value
    try:
        _Copier(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
        copy: T = pickle.loads(file.getbuffer())
    except pickle.PickleError, TypeError, AttributeError:
        return value
    return copy


class _Copier(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A row of a tensor would be pickled with all the other rows, which are other tasks' results."""
        tensor: Any = getattr(sys.modules.get("torch"), "Tensor", ())
        if isinstance(value, tensor):
            return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented
