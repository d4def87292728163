"""Hugging Face models in one line. Their libraries are imported only on workers."""

import contextlib
import importlib
import logging
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .errors import ConfigurationError
from .hosting import Traits, placement
from .models.declare import gpu_model
from .models.model import GpuModel
lazy from .sizing import estimate
lazy from .sizing.dtypes import parse_dtype
lazy from .sizing.sources import Repository, parse_source

__all__ = ["pipeline", "sentence_transformer"]


def pipeline(
    task: str,
    model: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    context: int | None = None,
    arguments: Mapping[str, Any] | None = None,
    **options: Any,
) -> GpuModel[Any]:
    """A `transformers` pipeline, such as `pipeline("text-classification", "owner/name")`.

    `context` is the most tokens to allow memory for, `arguments` go to `transformers.pipeline`, and
    `options` to `gpu_model`.
    """
    source = _Source.of(model, dtype, context, arguments)
    task = task.strip().lower()

    def load(device: str) -> Any:
        transformers = _library("transformers")
        place, given = source.resolve()
        if source.dtype:
            given["dtype"] = source.dtype
        if len((where := placement()).devices) > 1:
            limits = {number: where.size - gpu.context for number, gpu in enumerate(where.devices)}
            given["model_kwargs"] = {"max_memory": limits, **given.get("model_kwargs", {})}
            return transformers.pipeline(task, model=place, device_map="auto", **given)
        return transformers.pipeline(task, model=place, device=device, **given)

    return _declare(load, source, ("torch", "transformers.pipelines"), options)


def sentence_transformer(
    model: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    arguments: Mapping[str, Any] | None = None,
    **options: Any,
) -> GpuModel[Any]:
    """A `SentenceTransformer`. `arguments` go to that class, and `options` to `gpu_model`."""
    name = str(model).strip()
    if isinstance(model, str) and re.fullmatch(r"(all|multi-qa|paraphrase|msmarco|distiluse)-[\w.-]+", name):
        model = name if os.path.exists(name) else f"sentence-transformers/{name}"  # as the library reads it
    source = _Source.of(model, dtype, None, arguments)
    if not (logger := logging.getLogger("sentence_transformers")).level:
        logger.setLevel(logging.WARNING)  # at a worker's INFO, every encode() draws a progress bar

    def load(device: str) -> Any:
        library = _library("sentence_transformers")
        place, given = source.resolve()
        if source.dtype:
            given["model_kwargs"] = {"dtype": source.dtype, **given.get("model_kwargs", {})}
        return library.SentenceTransformer(place, device=device, **given)

    return _declare(load, source, ("torch", "sentence_transformers"), options)


@dataclass(frozen=True)
class _Source:
    model: str
    dtype: str | None
    context: int | None
    arguments: Mapping[str, Any]

    @classmethod
    def of(
        cls, model: object, dtype: str | None, context: int | None, arguments: Mapping[str, Any] | None
    ) -> _Source:
        if not isinstance(model, str | os.PathLike) or not str(model).strip():
            raise ConfigurationError(
                f"model is {model!r}. Give a repository, such as 'owner/name', or a folder."
            )
        for key in {"device", "device_map", "dtype", "torch_dtype"} & set(arguments or ()):
            advice = "Give it as dtype=" if "dtype" in key else "The worker chooses the device"
            raise ConfigurationError(f"arguments has {key!r}. {advice}.")
        if (kind := parse_dtype(dtype)) not in (None, "float32", "float16", "bfloat16"):
            raise ConfigurationError(
                f"dtype is {dtype!r}. Give float32, float16 or bfloat16, or name a quantised repository."
            )
        text = model.strip() if isinstance(model, str) else os.path.abspath(model)
        return cls(text, kind, context, dict(arguments or {}))

    def estimate(self) -> int:
        return estimate(self.model, dtype=self.dtype, context=self.context).total

    def is_quantised(self) -> bool:
        place, given = self.resolve()
        finding = {key: given[key] for key in given.keys() & {"revision", "token", "local_files_only"}}
        config: Mapping[str, Any] = {}
        with contextlib.suppress(OSError):  # not every model has a config.json at its top
            config, _ = _library("transformers").PretrainedConfig.get_config_dict(place, **finding)
        return any(each.get("quantization_config") for each in (config, given.get("model_kwargs", {})))

    def resolve(self) -> tuple[str, dict[str, Any]]:
        """What the library calls the model, and its other arguments."""
        if not isinstance(place := parse_source(self.model), Repository):
            return str(place), dict(self.arguments)
        return place.id, {"revision": place.revision, **self.arguments}


def _declare(
    load: Callable[[str], Any], source: _Source, imports: tuple[str, ...], options: dict[str, Any]
) -> GpuModel[Any]:
    name = re.sub(r"[^\w.-]", "-", source.model.rstrip("/").rpartition("/")[2].partition("@")[0])
    for option in options.keys() & {"to_device", "switch"}:
        raise ConfigurationError(
            f"A Hugging Face helper takes no {option}=. Write a loader, with @gpu_model."
        )

    def read() -> Any:
        if source.is_quantised():  # with no GPU in sight, the library may silently widen its weights
            raise ConfigurationError("A quantised model has to be loaded on its device.")
        return load("cpu")

    traits = Traits(estimate=source.estimate, read=read, imports=imports)
    return gpu_model(**{"name": name, "vram": "auto", **options}, traits=traits)(load)


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        package = name.replace("_", "-")
        raise ConfigurationError(
            f"This model needs {error.name} on its workers: pip install torch {package}"
        ) from error
