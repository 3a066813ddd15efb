VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN = .venv/bin
fits = $(filter $(VERSION).%,$(shell $(1) --version 2>/dev/null))

.PHONY: demo test lint gpu

demo: .venv/installed
	$(BIN)/sr-moo search --budget 100s --out runs/demo

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu: .venv/installed .venv/peer
	$(BIN)/pytest tests/training/test_cuda.py
	$(BIN)/python -m benchmarks.speed.gpu --peer .venv/peer
	$(BIN)/python -m benchmarks.speed.gpu_preset

# Vega, for the benchmarks alone. Its networks need neither torchvision nor imp, which left Python in 3.12.
.venv/peer: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --target $@ noah-vega==1.8.5 psutil pyzmq dill click thop
	mkdir $@/torchvision && touch $@/torchvision/__init__.py $@/torchvision/models.py $@/imp.py

# A .venv that another Python made is replaced.
ifeq ($(call fits,$(BIN)/python),)
.PHONY: .venv/installed
CREATE = $(if $(call fits,$(PYTHON)),$(PYTHON) -m venv --clear .venv,$(error Install Python $(VERSION), or name it with PYTHON=PATH))
endif

.venv/installed: pyproject.toml constraints.txt
	$(CREATE)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps --group openvino
	touch $@
