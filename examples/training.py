"""The training loop of sweep.py and variants.py. It is plain PyTorch."""

BASE = "sentence-transformers/all-MiniLM-L6-v2"
LIBRARIES = ["torch", "transformers.pipelines"]


def fine_tune(examples: dict[str, str], learning_rate: float = 2e-4, steps: int = 20, adapt=None):
    """Teach MiniLM, or `adapt(MiniLM)`, each text's label. Returns the tokenizer, network and loss."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"  # a runner sees only the GPU reserved for it
    names = sorted(set(examples.values()))
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    network = AutoModelForSequenceClassification.from_pretrained(BASE, id2label=dict(enumerate(names)))
    network = adapt(network) if adapt else network
    inputs = tokenizer(list(examples), padding=True, truncation=True, return_tensors="pt").to(device)
    labels = torch.tensor([names.index(label) for label in examples.values()], device=device)
    optimizer = torch.optim.AdamW(network.to(device).parameters(), lr=learning_rate)
    for _ in range(steps):
        loss = network(**inputs, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return tokenizer, network, loss.item()
