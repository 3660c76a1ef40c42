# Each target sets up .venv first. On a box that has torch already, name its Python: make demo PYTHON=python3
VENV_PYTHON := .venv/bin/python
ifneq ($(origin PYTHON),command line)
PYTHON := $(VENV_PYTHON)
endif

export PATH := $(PATH):$(CURDIR)/.llama.cpp/bin

.PHONY: demo setup test test-oldest soak lint bundle llama.cpp bench bench-gpu

demo: setup
	$(PYTHON) pretrain.py --demo --size=5m
	$(PYTHON) sample.py --ckpt=out/demo --prompt="def main("

test: setup
	$(PYTHON) -m pytest -q -n 2

# Installs and runs the package beside the oldest Python, torch and tokenizers that we claim, then tests the source there.
# Our transformers cannot run beside that tokenizers, so the tests that compare with it stay out.
OLDEST_PYTHON := $(firstword $(wildcard $(HOME)/.pyenv/versions/3.10*/bin/python) python3.10)
test-oldest:
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install -q torch==2.11.0 tokenizers==0.21.0 ".[gguf,sentencepiece]" pytest pytest-xdist hypothesis ruff
	cd .venv-oldest && bin/stockpot pretrain --demo --max_steps=2 --n_layer=1 --n_embd=32 --sample_every=0 --overwrite
	cd .venv-oldest && bin/stockpot sample --ckpt=out/demo --prompt=def --max_new_tokens=8
	.venv-oldest/bin/python -m pytest -q -n 2 -k "not transformers and not mistakes_are_explained" \
		$(patsubst %,tests/test_%.py,bundle faults format gguf run settings)

# The long campaign of faults and fuzzing: about 20 minutes on 2 cores
soak: setup
	$(PYTHON) -m pytest -q -n 2 --soak --hypothesis-profile=soak tests/test_faults.py tests/test_fuzz.py

lint: setup
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

bundle: setup
	for recipe in pretrain cpt sft finetune_mix sample; do $(PYTHON) -m tools.bundle $$recipe.py || exit 1; done

# From conda-forge, into .llama.cpp/bin. Without llama.cpp, the tests of GGUF files are skipped.
llama.cpp: .llama.cpp/bin/llama-server
.llama.cpp/bin/llama-server:
	micromamba create -q -y -p $(CURDIR)/.llama.cpp -c conda-forge "llama.cpp>=9222=cpu*"

# Some hours on 2 cores. On a corpus of your own: make bench DATA=novels/
bench: setup
	$(PYTHON) -m bench.time_to_loss --data="$(DATA)" --seed=1 --size=1m --n_embd=96 --vocab_size=1024 --tokens=4.2e6 \
		--lr=5e-3 --rows=8 --warm_up=0.5 --floor=0.1 --first_try=0.28
	$(PYTHON) -m bench.time_to_loss --data="$(DATA)" --seed=1
	$(PYTHON) -m bench.scaling --data="$(DATA)"
	$(PYTHON) -m bench.host
	$(PYTHON) -m bench.ablations --data="$(DATA)"
	$(PYTHON) -m bench.throughput --size=5m
	$(PYTHON) -m bench.throughput --size=100m --steps=2
	$(PYTHON) -m bench.breakdown --data="$(DATA)"
	$(PYTHON) -m bench.decoding
	$(PYTHON) -m bench.data_path
	$(PYTHON) -m bench.scale --data="$(DATA)"
	$(PYTHON) -m bench.memory

# Installs nothing and needs no data: make bench-gpu PYTHON=python3 STAGES="correctness|speed"
# To rehearse it on a CPU: make bench-gpu QUICK=true
bench-gpu:
	$(PYTHON) -m bench.gpu --stages="$(STAGES)" --quick=$(or $(QUICK),false)

ifeq ($(PYTHON),$(VENV_PYTHON))
setup: .venv/ready
else
setup:  # adds what is missing, and leaves the box's own torch and other versions alone
	$(PYTHON) -m pip install -q "tokenizers<1" $$(sed -n 's/==.*//p' requirements.txt)
endif

.venv/ready: requirements.txt
	python3 -m venv .venv
	$(VENV_PYTHON) -m pip install -q -r requirements.txt
	touch $@
