"""Reading users' functions without evaluating their annotations.

Those often name a model's library, which a sender must never import. `inspect.signature` runs them even
when it is asked for their text, and that alone would carry out a lazy import.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, get_type_hints
lazy import annotationlib


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """With no annotations."""
    return inspect.signature(_unannotated(function))


def annotation_texts(function: Callable[..., Any]) -> dict[str, str]:
    function = inspect.unwrap(function)
    if annotate := getattr(function, "__annotate__", None):
        return annotationlib.call_annotate_function(_without_globals(annotate), annotationlib.Format.STRING)
    return {name: str(text) for name, text in getattr(function, "__annotations__", {}).items()}


def hints_of(function: Callable[..., Any], names: Iterable[str]) -> dict[str, Any]:
    """The types of these parameters, or of "return". One that only a type checker can find is left out."""
    function = inspect.unwrap(function)
    annotate = getattr(function, "__annotate__", None)
    given = annotation_texts(function) if annotate else getattr(function, "__annotations__", {})
    hints: dict[str, Any] = {}
    for name in given.keys() & names:
        with contextlib.suppress(NameError):
            one = SimpleNamespace(__annotations__={name: given[name]})
            hints |= get_type_hints(one, getattr(function, "__globals__", {}), _closure_of(annotate))
    return hints


def _unannotated(function: Any) -> Any:
    """A callable with the same parameters."""
    if isinstance(function, MethodType):
        return MethodType(_unannotated(function.__func__), function.__self__)
    if hasattr(function, "__signature__"):
        return function
    if hasattr(function, "__wrapped__"):
        return _unannotated(function.__wrapped__)
    if isinstance(function, FunctionType):
        return _without_globals(function)
    if isinstance(function, functools.partial):
        return functools.partial(_unannotated(function.func), *function.args, **function.keywords)
    method = inspect.getattr_static(function, "__init__" if inspect.isclass(function) else "__call__", None)
    return MethodType(_unannotated(method), function) if isinstance(method, FunctionType) else function


def _without_globals(function: Any) -> FunctionType:
    copy = FunctionType(function.__code__, {}, argdefs=function.__defaults__, closure=function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _closure_of(annotate: Any) -> dict[str, Any]:
    """What annotations use of the locals of a function around them."""
    names = {}
    if annotate and annotate.__closure__:
        for name, cell in zip(annotate.__code__.co_freevars, annotate.__closure__, strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                names[name] = cell.cell_contents
    return names
