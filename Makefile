# Each target sets up .venv first. On a box that has torch already, name its Python: make demo PYTHON=python3
VENV_PYTHON := .venv/bin/python
ifneq ($(origin PYTHON),command line)
PYTHON := $(VENV_PYTHON)
endif

.PHONY: demo setup test soak lint bench bench-gpu

demo: setup
	$(PYTHON) pretrain.py --demo --size=5m
	$(PYTHON) sample.py --ckpt=out/demo --prompt="def main("

test: setup
	$(PYTHON) -m pytest -q -n 2

# The long campaign of faults and fuzzing: about 20 minutes on 2 cores
soak: setup
	$(PYTHON) -m pytest -q -n 2 --soak --hypothesis-profile=soak tests/test_faults.py tests/test_fuzz.py

lint: setup
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

# Some hours on 2 cores. On a corpus of your own: make bench DATA=novels/
bench: setup
	$(PYTHON) -m bench.time_to_loss --data="$(DATA)"
	$(PYTHON) -m bench.ablations --data="$(DATA)"
	$(PYTHON) -m bench.throughput --size=5m
	$(PYTHON) -m bench.throughput --size=100m --steps=2
	$(PYTHON) -m bench.breakdown --data="$(DATA)"
	$(PYTHON) -m bench.decoding
	$(PYTHON) -m bench.data_path
	$(PYTHON) -m bench.scale --data="$(DATA)"
	$(PYTHON) -m bench.memory

# Installs nothing and needs no data: make bench-gpu PYTHON=python3
bench-gpu:
	$(PYTHON) -m bench.throughput --device=cuda --size=gpt2 --rounds=1 --steps=5 --only="stockpot, compiled|transformers"
	$(PYTHON) -m bench.throughput --device=cuda --size=1b --rounds=1 --steps=2 --only="stockpot, compiled"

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
