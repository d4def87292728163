# PyTorch's wheels bring CUDA's libraries and the container runtime brings the driver,
# so one plain Python image serves GPU and CPU workers.
FROM python:3.15-slim

ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 HF_HOME=/var/cache/huggingface

# Triton, which torch.compile and many models' kernels use, builds a C module when it first runs.
# For the CPU, torch.compile builds C++.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc g++ libc6-dev \
    && rm -rf /var/lib/apt/lists/*

COPY requirements-dev.txt /tmp/constraints.txt
RUN pip install --constraint /tmp/constraints.txt torch transformers flower

COPY pyproject.toml README.md /src/
COPY celery_gpu /src/celery_gpu
RUN pip install --constraint /tmp/constraints.txt /src

# A new volume takes its owner and mode from the folder that it is mounted on.
RUN useradd --create-home --uid 1000 celery \
    && install -d -o celery -g celery -m 700 /var/lib/celery-gpu/ledger "$HF_HOME"

WORKDIR /app
COPY examples examples
USER celery
CMD ["celery", "-A", "examples.text", "worker", "-Q", "realtime,interactive,batch", "--loglevel", "INFO"]
