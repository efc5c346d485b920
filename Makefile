PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

# Kernels start in other folders, where a relative path would mean something else.
absolute = $(if $(filter /% ~%,$(firstword $(1))),$(1),$(CURDIR)/$(1))
ifneq ($(EYELIB_DATA),)
override EYELIB_DATA := $(call absolute,$(EYELIB_DATA))
export EYELIB_DATA
endif
ifneq ($(EYELIB_CACHE),)
override EYELIB_CACHE := $(call absolute,$(EYELIB_CACHE))
export EYELIB_CACHE
endif

.PHONY: book test lab lint bench setup lock

book: $(READY)
	$(BIN)/jupyter-book build book/

# The tests' networks are tiny, so two processes are faster than two threads.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lab: $(READY)
	$(BIN)/jupyter lab --ip 127.0.0.1 --LabApp.news_url=None \
		--MappingKernelManager.transport_encryption=auto \
		--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate notebooks

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Needs OCTDL and DeepDRiD. For some of it: make bench BENCH="epoch swarm"
bench: $(READY)
	$(BIN)/python -m benchmarks $(BENCH)

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and \
		'eyelib needs Python 3.11 or later. Try: make PYTHON=python3.11')"
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[lab,dev]"
	touch $@

# Lock the versions that are in .venv now. torch pins its own CUDA libraries.
lock:
	$(BIN)/python -m pip freeze --exclude-editable | grep -vE '^(nvidia-|cuda-|triton)' > constraints.txt
