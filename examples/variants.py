"""Many LoRA adapters on one base model. A new one is served as soon as it is saved, with no restart.

$ celery -A variants worker -Q interactive,batch
$ python variants.py
"""

import json
import tempfile
from pathlib import Path

from celery import Celery, group
from training import BASE, LIBRARIES, fine_tune

import celery_gpu
from celery_gpu import gpu_model, gpu_task

app = celery_gpu.install(Celery("variants", broker="redis://localhost", backend="redis://localhost"))
app.conf.gpu_preload_imports = LIBRARIES

TUNES = Path(__file__).parent / "tunes"


def use_adapter(model, name):
    """An adapter is a megabyte or so, and brings its own head."""
    _, network = model
    if name not in getattr(network, "peft_config", ()):
        network.load_adapter(str(TUNES / name), adapter_name=name)
    network.set_adapter(name)
    network.eval().config.id2label = dict(enumerate(json.loads((TUNES / name / "labels.json").read_text())))


@gpu_model(vram="500MB", variants=lambda: [folder.name for folder in TUNES.glob("[!.]*")], switch=use_adapter)
def classifier():
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    return AutoTokenizer.from_pretrained(BASE), AutoModelForSequenceClassification.from_pretrained(BASE)


@gpu_task(model=classifier, lane="interactive", batch_size=32)
def classify(model, texts: list[str]):
    tokenizer, network = model
    inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(network.device)
    return [network.config.id2label[each] for each in network(**inputs).logits.argmax(-1).tolist()]


@gpu_task(vram="1GB")
def tune(name: str, examples: dict[str, str]):
    from peft import LoraConfig, get_peft_model

    if len(set(examples.values())) != 2:
        raise ValueError("Give examples of two labels, since the adapters share a head of that size.")
    if not name.isalnum():
        raise ValueError(f"{name!r} becomes a folder's name, so use only letters and digits.")
    if (TUNES / name).exists():  # delivery is at least once
        return
    lora = LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=32)
    _, network, _ = fine_tune(examples, 3e-3, 30, adapt=lambda base: get_peft_model(base, lora))
    TUNES.mkdir(exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".", dir=TUNES))  # not listed until it is whole
    (draft / "labels.json").write_text(json.dumps(sorted(set(examples.values()))))
    network.save_pretrained(draft)
    draft.rename(TUNES / name)


if __name__ == "__main__":
    texts = ["I love my cat", "I hate this dog", "I love my car", "I hate this bus"]
    labels = {
        "mood": ["happy", "angry", "happy", "angry"],
        "topic": ["animals", "animals", "transport", "transport"],
    }
    group(tune.s(name, dict(zip(texts, labels[name], strict=True))) for name in labels).apply_async().get()
    for text in ("I love my puppy", "I hate this train"):
        answers = [classify.apply_async([text], model=f"classifier:{name}") for name in labels]
        print(f"{text}:", *(answer.get() for answer in answers))
