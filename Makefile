PYTHON ?= python3
DEVICE ?= cuda
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
QUICK := bin/python -m pytest --numprocesses 2 --dist loadscope -m "not (slow or reference or exhaustive or cluster)"

.PHONY: run test reference exhaustive quick oldest lint bench cuda-sim gpu-check soak slurm

run: .venv/.base
	$(BIN)/python -m genexp +experiment=gpt2_fsdp $(ARGS)

test: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadscope -m "not (reference or exhaustive or cluster)" $(ARGS)

reference: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadscope -m reference $(ARGS)

exhaustive: .venv/.dev
	$(BIN)/pytest --numprocesses 2 -m exhaustive $(ARGS)

quick: .venv/.dev
	.venv/$(QUICK) $(ARGS)

# The oldest supported transformers, in an environment that borrows everything else. Its huggingface_hub lacks the pytest
# plugin that the borrowed one announces.
oldest: .venv/.dev
	$(BIN)/python -m venv --without-pip .venv/oldest
	echo "import site; site.addsitedir('$$(realpath .venv/lib/*/site-packages)')" > $$(echo .venv/oldest/lib/*/site-packages)/borrowed.pth
	.venv/oldest/bin/python -m pip install --quiet --disable-pip-version-check --no-warn-conflicts 'transformers==5.17.*'
	.venv/oldest/$(QUICK) -p no:huggingface_hub $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# The GPU code on two simulated cards. That shows placement, memory and counts, but not speed or real kernels.
cuda-sim: .venv/.dev
	$(BIN)/python -m tests.simulated_cuda --gpus 2 -m pytest --numprocesses 2 --dist loadscope -m "cuda or cuda_sim" $(ARGS)

# It installs nothing, since a GPU node may have no network.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check --device $(DEVICE) $(ARGS)

soak: .venv/.base
	$(BIN)/python -m benchmarks.soak $(ARGS)

slurm: .venv/.dev
	$(BIN)/pytest -m cluster $(ARGS)

.venv/.base: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.base
	$(INSTALL) --editable '.[$*]'
	touch $@
