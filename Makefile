PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test test-timm timm-logits gpu docs samples

# Classifies the sample digits.
demo: .venv/runs
	$(BIN)/vitcli classify sample_weights/digits -w sample_weights/digits.safetensors --top-k 1

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/pytest -n 2 --dist loadfile

# torchvision, which timm imports, needs a build of torch that is several gigabytes large.
test-timm: .venv-timm/installed
	.venv-timm/bin/pytest tests/timm_parity

timm-logits: .venv-timm/installed
	PYTHONPATH=tests .venv-timm/bin/python tests/timm_parity/record.py

# Uses the machine's own Python and torch, and no network.
gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'no CUDA device'"
	$(PYTHON) -m pytest tests/gpu
	PYTHONPATH=$(CURDIR) $(PYTHON) benchmarks/gpu.py

docs: .venv/installed
	$(BIN)/python docs/make_reference.py > docs/commands.md

samples: .venv/installed
	$(BIN)/python sample_weights/export_digits.py build/digits
	$(BIN)/vitcli train build/digits/train --from-scratch --size 8 --patch 2 --channels 1 \
		--width 48 --depth 3 --augment rotate,crop --epochs 60 --threads 1 \
		-o build/digits.safetensors
	$(BIN)/vitcli eval build/digits/test -w build/digits.safetensors --format table
	cp build/digits.safetensors sample_weights/

.venv/runs: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e . torch==2.13.0
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@

.venv-timm/installed: pyproject.toml
	$(PYTHON) -m venv .venv-timm
	.venv-timm/bin/pip install --quiet -e . torch==2.14.1 torchvision==0.29.1 \
		timm open_clip_torch peft transformers onnx onnxruntime pytest hypothesis
	touch $@
