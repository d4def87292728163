"""The settings that PyTorch keeps for each thread."""

import sys
from collections.abc import Callable
from contextlib import ExitStack


def torch_modes() -> Callable[[ExitStack], None]:
    """Returns what gives another thread those that this one has now, for as long as the stack is open."""
    if not (torch := sys.modules.get("torch")):
        return lambda _: None
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    device, threads = torch.get_default_device(), torch.get_num_threads()
    cache = torch.is_autocast_cache_enabled()
    autocast = {
        kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")
    }
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def apply(stack: ExitStack) -> None:
        if inference:
            stack.enter_context(torch.inference_mode())
        torch.set_grad_enabled(grad)
        if stream is not None:
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
        if device.type != "cpu":  # any default device makes each of PyTorch's functions slower
            torch.set_default_device(device)
        for kind, (enabled, dtype) in autocast.items():
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        torch.set_autocast_cache_enabled(cache)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)

    return apply
