"""Copies of values that may hold NumPy arrays and PyTorch tensors, without importing either."""

import io
import pickle
import sys
from collections.abc import Callable, Mapping
from typing import Any

_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})


def plain(value: Any) -> Any:
    """With lists and numbers in place of arrays and tensors."""
    return _with_each(value, _listed)


def own_arrays(value: Any) -> Any:
    """With copies of them in RAM, since the model may fill the same buffers again."""
    return _with_each(value, _copied)


def _listed(array: Any) -> Any:
    return plain(array.tolist()) if getattr(array.dtype, "hasobject", False) else array.tolist()


def _copied(array: Any) -> Any:
    return array.detach().to("cpu", copy=True) if hasattr(array, "detach") else array.copy()


def _with_each(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) in _SCALARS or not ("numpy" in sys.modules or "torch" in sys.modules):
        return value
    arrays = tuple(
        kind
        for module, name in (("numpy", "ndarray"), ("numpy", "generic"), ("torch", "Tensor"))
        if (kind := getattr(sys.modules.get(module), name, None))
    )
    return _convert(value, arrays, change)


def _convert(value: Any, arrays: tuple[Any, ...], change: Callable[[Any], Any]) -> Any:
    if isinstance(value, arrays):
        return change(value)
    if isinstance(value, Mapping):
        return {_convert(key, arrays, _listed): _convert(item, arrays, change) for key, item in value.items()}
    if isinstance(value, list | tuple) and not _SCALARS.issuperset(map(type, value)):
        items = [_convert(item, arrays, change) for item in value]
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
