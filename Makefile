# Each target installs what it needs into .venv, at the versions in requirements-dev.txt.
# `make test VENV=` installs nothing and uses $(PYTHON) as it is. ARGS go to the target's command.

PYTHON ?= python3
VENV ?= .venv
ARGS ?=
# The tests mostly wait for workers, so they gain from more processes than there are cores.
JOBS ?= 4
REPORT ?= gpu-report.md

PACKAGES_test = pytest pytest-celery pytest-timeout pytest-xdist hypothesis Django numpy pillow mypy celery-types gguf safetensors huggingface_hub httpx h11 openai pydantic "psycopg[binary]" flower sentry-sdk opentelemetry-sdk opentelemetry-instrumentation-celery
PACKAGES_lint = ruff mypy celery-types types-psutil import-linter pytest flower httpx h11
PACKAGES_browser = playwright
PACKAGES_models = peft transformers sentence-transformers fastapi uvicorn ollama

ifeq ($(VENV),)
PY = $(PYTHON)
else
PY = $(VENV)/bin/python
needs = $(addprefix $(VENV)/.installed-,base $(1))
endif

LOUD_PIP = $(PY) -m pip install --disable-pip-version-check --constraint requirements-dev.txt
PIP = $(LOUD_PIP) --quiet
# Every worker that a test starts would otherwise compile the package, where Python may not write bytecode.
PYTEST = $(PY) -m compileall -q celery_gpu && $(PY) -m pytest --numprocesses $(JOBS) --dist loadfile

.PHONY: help demo test test-slow test-all lint test-gpu bench chaos
.NOTPARALLEL:

help:
	@sed -n 's/^\([a-z-]*\):.*## /make \1|/p' Makefile | awk -F'|' '{ printf "%-16s %s\n", $$1, $$2 }'

demo: $(call needs,torch models) ## Three real models in three lanes, on a budget that holds two
	@$(PY) -m examples.demo $(ARGS)

test: $(call needs,test) ## The tests, on a real Redis and real workers; no GPU or PyTorch
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(call needs,test browser torch models) ## Only the tests that `make test` leaves out
	$(PYTEST) -m slow $(ARGS)

test-all: test test-slow ## Both

lint: $(call needs,lint) ## ruff, mypy and the import contracts
	$(PY) -m ruff check
	$(PY) -m ruff format --check
	$(PY) -m mypy --strict
	$(PY) -c "from importlinter.cli import lint_imports_command as lint; lint()"

# The two limits add up to less than 8 minutes.
test-gpu: $(call needs,test torch) ## The checks that need a real NVIDIA card; writes gpu-report.md
	$(PY) -m pytest tests/gpu --timeout 60 --session-timeout 400 --tb short --gpu-report "$(REPORT)" $(ARGS)

bench: $(call needs,batches torch models) ## The plugin against hand-tuned Celery
	$(PY) -m benchmarks $(ARGS)

chaos: $(call needs,test) ## Kill workers, runners and the broker under load, and count what is lost
	$(PY) -m tests.chaos $(ARGS)

$(VENV)/.installed-base: pyproject.toml requirements-dev.txt Makefile
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) and sys.exit(); \
		sys.exit("Python 3.15 or newer is needed. Name one: make PYTHON=python3.15")'
	@echo "Installing celery-gpu into $(VENV)"
	@test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	@$(PIP) --editable ".[local-redis]"
	@touch $@

# celery-batches declares an older Celery than this one, but runs on it.
$(VENV)/.installed-batches: $(VENV)/.installed-base
	@$(PIP) --no-deps celery-batches
	@touch $@

$(VENV)/.installed-torch: $(VENV)/.installed-base
	@echo "Installing PyTorch. With its CUDA libraries, that is a download of about 3 GB, once."
	@$(LOUD_PIP) --progress-bar on torch numpy
	@touch $@

$(VENV)/.installed-%: $(VENV)/.installed-base
	@echo "Installing $(PACKAGES_$*)"
	@$(PIP) $(PACKAGES_$*)
	@touch $@
