PYTHON ?= python$(shell cat .python-version)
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

# Apart, because transformers resizes differently once timm's torchvision is installed.
test-timm: .venv-timm/installed
	.venv-timm/bin/pytest tests/timm_parity

timm-logits: .venv-timm/installed
	PYTHONPATH=tests .venv-timm/bin/python tests/timm_parity/record.py

# Uses the machine's own Python and torch, and no network.
gpu: PYTHON = python3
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

# uv unpacks torch's gigabytes in a quarter of pip's time.
define install
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet uv
	$(@D)/bin/uv pip install --quiet --python $(@D) $(1)
	touch $@
endef

.venv/runs: pyproject.toml
	$(call install,-e . torch==2.16.0)

.venv/installed: pyproject.toml
	$(call install,-e ".[dev]")

.venv-timm/installed: pyproject.toml
	$(call install,-e . torch==2.16.0 \
		timm open_clip_torch peft transformers onnx onnxruntime pytest hypothesis)
