"""Models that live in a server. Each is one more resident, which the worker loads, counts and evicts."""

from .client import ComfyUI, Server
from .declare import comfyui, custom, llama_cpp, ollama, vllm

__all__ = ["ComfyUI", "Server", "comfyui", "custom", "llama_cpp", "ollama", "vllm"]
