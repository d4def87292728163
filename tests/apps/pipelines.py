"""Real models, each kept in RAM and also loaded plainly. The card holds one."""

import os

from celery import Celery

import celery_gpu
from celery_gpu import gpu_model, gpu_task, huggingface

app = celery_gpu.install(Celery("pipelines"))
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def tied(dtype):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    network = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=getattr(torch, dtype))
    network.register_buffer("offset", torch.arange(3.0), persistent=False)
    return AutoTokenizer.from_pretrained("distilbert/distilgpt2"), network


for model in (
    huggingface.pipeline("text-classification", SENTIMENT, name="sentiment", vram="5GB"),
    huggingface.sentence_transformer("all-MiniLM-L6-v2", name="minilm", vram="5GB"),
):
    gpu_model(name=f"plain-{model.name}", vram="5GB")(lambda device, model=model: model(device))
gpu_model(name="gpt", vram="5GB", variants=["float32", "bfloat16"])(lambda variant: tied(variant))
gpu_model(name="plain-gpt", vram="5GB", variants=["float32", "bfloat16"])(
    lambda device, variant: tied(variant)
)


@gpu_task(name="pipelines.tune", model="sentiment")
def tune(model):
    import torch

    torch.set_float32_matmul_precision("medium")
    return os.getpid()


@gpu_task(name="pipelines.answer", model="sentiment")
def answer(model, text, spoil=False):
    import torch

    with torch.no_grad():
        if isinstance(model, tuple):
            tokenizer, network = model
            output = network(**tokenizer(text, return_tensors="pt"), output_hidden_states=True)
            logits = output.logits[0, -1, :50]
            is_tied = network.lm_head.weight is network.transformer.wte.weight
            value = [logits.float(), str(logits.dtype), is_tied, network.offset, len(output.hidden_states)]
        else:
            network = model if isinstance(model, torch.nn.Module) else model.model
            value = model.encode(text) if network is model else model(text)
        for weight in network.parameters() if spoil else ():
            weight.zero_()
    return {"value": value, "pid": os.getpid()}
