"""`llama_cpp()`, `ollama()`, `vllm()`, `comfyui()` and `custom()`."""

import inspect
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..errors import ConfigurationError, suggest
from ..hosting import Traits
from ..models.declare import gpu_model
from ..models.model import GpuModel
from ..units import parse_count
from .backends import open_backend
from .client import ComfyUI, Server
from .placeholders import used_in
from .spec import Mode, Spec, Urls, is_this_host, parse_urls
lazy from ..sizing import parse_context
lazy from .server_model import serving

type Path = str | os.PathLike[str]

_USUAL_PORTS = {"llama_cpp": 8080, "ollama": 11434, "vllm": 8000, "comfyui": 8188}
# The flags that keep a server private and inside its reservation, and the option that sets each.
_OWN_FLAGS = {
    "llama_cpp": {
        "-m --model -hf --hf-repo --models-dir --models-preset": "path=",
        "-c --ctx-size": "context=",
        "-np --parallel": "concurrency=",
        "-ngl --gpu-layers --n-gpu-layers -fit --fit": "vram= and cpu_fallback=",
        "-dev --device": "gpus= and where=",
    },
    "vllm": {
        "--gpu-memory-utilization --kv-cache-memory-bytes": "vram=",
        "--max-model-len": "context=",
        "--max-num-seqs": "concurrency=",
        "-tp --tensor-parallel-size -pp --pipeline-parallel-size -dp --data-parallel-size": "gpus=",
        "--enable-sleep-mode": "sleep=True",
        "--served-model-name": "server.model",
    },
    "comfyui": {"--reserve-vram": "vram=", "--cuda-device": "where="},
}


def llama_cpp(
    name: str, path: Path | None = None, *, model: str | None = None, **options: Any
) -> GpuModel[Server]:
    """A GGUF model in `llama-server`. `path` is a file or a Hugging Face repository.

    With `url=`, `model` names one of a router's models. A server with one model can't unload it.
    """
    spec = _spec("llama_cpp", name, options, path=_text(path), model=_text(model))
    if spec.mode == "managed":
        _need(spec, spec.path, 'path="model.gguf"')
        spec = replace(spec, model=spec.model or spec.name)
    elif not spec.model:
        spec = _always_loaded(spec, options)
    return _declare(spec, options, Traits(), sizable=bool(spec.path))


def ollama(name: str, model: str | None = None, **options: Any) -> GpuModel[Server]:
    """A model that Ollama has pulled, such as "qwen3:8b". It defaults to `name`."""
    spec = _spec("ollama", name, options, model=_text(model) or _text(name))
    # It places layers by the memory that is free as it loads.
    return _declare(spec, options, Traits(quiet_start=spec.mode == "managed"), sizable=True)


def vllm(name: str, model: Path | None = None, *, sleep: bool = False, **options: Any) -> GpuModel[Server]:
    """A Hugging Face repository or a folder in vLLM. With `sleep`, an eviction moves its weights to RAM."""
    spec = _spec("vllm", name, options, model=_text(model), sleep=sleep)
    managed = spec.mode == "managed"
    if managed:
        _need(spec, spec.model, 'model="owner/name"')
    elif not sleep:
        spec = _always_loaded(spec, options)
    fetch = (lambda: open_backend(spec).fetch()) if managed else None
    traits = Traits(fetch=fetch, quiet_start=managed, fixed_size=True, sleeps=sleep and managed)
    return _declare(spec, options, traits, sizable=managed)


def comfyui(name: str, path: Path | None = None, **options: Any) -> GpuModel[ComfyUI]:
    """One ComfyUI, with whatever its workflows load. `path` is the folder that holds its main.py."""
    spec = _spec("comfyui", name, options, path=_text(path))
    if spec.context:
        raise ConfigurationError(f"The server {spec.name!r} has context=, which ComfyUI has no use for.")
    if spec.mode == "managed":
        _need(spec, spec.path, 'path="/opt/ComfyUI"')
    return _declare(spec, options, Traits(fixed_size=True), sizable=False)


def custom(
    name: str, command: str | Sequence[object], *, ready: str = "/health", model: str | None = None,
    **options: Any,
) -> GpuModel[Server]:  # fmt: skip
    """Any program that serves HTTP on `{port}`. It is loaded once a GET of the path `ready` succeeds."""
    for option in options.keys() & {"url", "remote", "context", "program", "args"}:
        raise ConfigurationError(
            f"custom() has no option {option!r}. The worker starts this server, by its command alone."
        )
    spec = _spec("custom", name, options, model=_text(model), ready="/" + _text(ready).lstrip("/"))
    if not (isinstance(ready, str) and re.fullmatch(r"[!-~]+", _text(ready))) or "://" in ready:
        raise ConfigurationError(f'ready of the server {spec.name!r} must be a path, such as "/health".')
    program, *args = _words(command, "command", spec.name) or [""]
    if not program.strip():
        raise ConfigurationError(f"The server {spec.name!r} needs a command, which starts with its program.")
    used = used_in([*args, *dict(spec.env).values()], spec.name)
    if "port" not in used:
        raise ConfigurationError(
            f"The server {spec.name!r} must listen where the worker says. Put {{port}} in its command "
            'or in env=, as in ["serve", "--port", "{port}"].'
        )
    traits = Traits(quiet_start=True, fixed_size=True)  # it may size itself by the memory that is free
    return _declare(
        replace(spec, program=(program.strip(),), args=tuple(args)), options, traits, sizable=False
    )


def _spec(kind: str, name: str, options: dict[str, Any], **own: Any) -> Spec:
    """Takes the options that all servers share out of `options`, and leaves those of `gpu_model`."""
    shared = list(inspect.signature(_read).parameters)[2:]
    model_options = set(inspect.signature(gpu_model).parameters) - {"misplaced", "unknown"}
    known = {*shared, *own, *model_options} - {"name", "traits", "variants"}
    for option in options.keys() - known:
        raise ConfigurationError(f"{kind}() has no option {option!r}. {suggest(option, known)}")
    spec = _read(kind, _text(name), **{key: options.pop(key) for key in shared if key in options})
    concurrency = parse_count(options.get("concurrency", 1), "concurrency")
    falls_back = options.get("cpu_fallback", False) is not False  # 0 means at once
    return replace(spec, concurrency=concurrency, cpu_fallback=falls_back, **own)


def _read(
    kind: str,
    name: str,
    url: Urls | None = None,
    remote: bool | None = None,
    api_key: str | None = None,
    context: int | str | None = None,
    program: Path | Sequence[Path] = (),
    args: str | Sequence[object] = (),
    env: Mapping[str, object] | None = None,
) -> Spec:
    urls = () if url is None else parse_urls(url, _USUAL_PORTS[kind])
    mode: Mode = "managed"
    if urls:
        if program or args or env:
            raise ConfigurationError(
                f"The server {name!r} has url=, so it is not started here. Remove program=, args= and env=."
            )
        if remote is False and len(urls) > 1:
            raise ConfigurationError(f"The server {name!r} has remote=False, which takes one address.")
        elsewhere = len(urls) > 1 or not is_this_host(urls[0]) if remote is None else remote
        mode = "remote" if elsewhere else "attached"
    elif remote:
        raise ConfigurationError(f"The server {name!r} has remote=True, so it needs url=.")
    if not (key := _text(api_key)).isascii() or not key.isprintable():
        raise ConfigurationError(f"api_key of the server {name!r} has characters that a header can't carry.")
    words = _words(args, "args", name)
    _check_flags(kind, name, words)
    return Spec(
        kind,
        name,
        mode,
        urls=urls,
        api_key=key,
        context=None if context is None else _tokens(context),
        program=tuple(map(_text, [program] if isinstance(program, str | os.PathLike) else program)),
        args=words,
        env=tuple((str(variable), str(value)) for variable, value in (env or {}).items()),
    )


def _words(given: str | Sequence[object], option: str, name: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(given) if isinstance(given, str) else map(str, given))
    except (TypeError, ValueError) as error:
        raise ConfigurationError(
            f"{option} of the server {name!r} can't be split into words: {error}. Give a list."
        ) from None


def _check_flags(kind: str, name: str, words: Sequence[str]) -> None:
    own = {"--host --listen --port": "url= for a server that others can reach", **_OWN_FLAGS.get(kind, {})}
    for word in words:
        flag = word.partition("=")[0].replace("_", "-")
        for flags, option in own.items():
            if flag in flags.split():
                raise ConfigurationError(
                    f"args of the server {name!r} has {flag}, which the worker sets itself. Use {option}."
                )


def _tokens(context: int | str) -> int:
    return parse_context(context)


def _need(spec: Spec, value: str, example: str) -> None:
    if not value:
        raise ConfigurationError(f"The server {spec.name!r} needs {example}, or the url= of a running one.")


def _always_loaded(spec: Spec, options: dict[str, Any]) -> Spec:
    """What a server can't unload is already counted, as memory that other programs use."""
    options.pop("vram", None)
    return replace(spec, mode="remote")


def _declare(spec: Spec, options: dict[str, Any], traits: Traits, *, sizable: bool) -> GpuModel[Any]:
    if spec.mode == "remote":
        options, traits = {**options, "vram": "0B"}, Traits(remote=True)
    elif str(options.setdefault("vram", "auto")).strip().lower() == "auto":
        if not sizable:
            raise ConfigurationError(
                f'The memory of the server {spec.name!r} can\'t be estimated. State its peak: vram="8GB".'
            )
        traits = replace(traits, estimate=lambda: open_backend(spec).estimate())
    if spec.mode == "attached":
        options, traits = {**options, "max_copies": 1}, replace(traits, attached=True)

    def serve(device: str) -> Iterator[Any]:
        kind = open_backend(spec)
        with serving(kind) as resident:
            yield resident

    traits = replace(traits, imports=("httpx", "h11"), server=spec)
    return gpu_model(name=spec.name, traits=traits, **options)(serve)


def _text(value: object) -> str:
    return "" if value is None else str(value).strip()
