# Each target sets up .venv first. On a box that has torch already, name its Python: make demo PYTHON=python3
VENV_PYTHON := .venv/bin/python
ifneq ($(origin PYTHON),command line)
PYTHON := $(VENV_PYTHON)
endif

.PHONY: demo setup test lint bench

demo: setup
	$(PYTHON) pretrain.py --demo --size=5m
	$(PYTHON) sample.py --ckpt=out/demo --prompt="def main("

test: setup
	$(PYTHON) -m pytest -q -n 2

lint: setup
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

bench: setup
	$(PYTHON) -m bench.throughput
	$(PYTHON) -m bench.data_path

ifeq ($(PYTHON),$(VENV_PYTHON))
setup: .venv/ready
else
setup:  # adds what is missing, and leaves the box's own torch and other versions alone
	$(PYTHON) -m pip install -q $$(sed -n 's/==.*//p' requirements.txt)
endif

.venv/ready: requirements.txt
	python3 -m venv .venv
	$(VENV_PYTHON) -m pip install -q -r requirements.txt
	touch $@
