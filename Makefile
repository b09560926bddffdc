# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALL ?= $(BIN)/python -m pip install --quiet --no-compile

# What a run sets for itself in `keep_freed_memory`, but early enough for every thread of a test.
test manual: export MALLOC_ARENA_MAX = 1
test manual: export MALLOC_MMAP_MAX_ = 0
test manual: export MALLOC_TRIM_THRESHOLD_ = 4000000000
# Where it is installed, jemalloc takes a seventh off tracing and compiling.
test manual: export LD_PRELOAD ?= $(firstword $(wildcard /usr/lib/*/libjemalloc.so.2))
test manual: export MALLOC_CONF = thp:always,metadata_thp:always

# Model-written, in the manner of the sample, which has none of them.
DEMO_TEXTS = 'Return True if the folder is empty, and [MASK] otherwise.' \
	'Raise an [MASK] if the name is too long.' \
	'The size must [MASK] a positive integer.' \
	'Return a [MASK] of all the open files.'

.PHONY: demo test manual lint docs oracles tpu cuda

demo: $(VENV)/.plmx
	$(BIN)/python -m plmx.main --config experiments/demo.py
	printf '%s\n' $(DEMO_TEXTS) | $(BIN)/plmx predict runs/demo --task masked_lm --data -

test: $(VENV)/.test
	PLMX_TRANSFORMERS4=$(abspath $(wildcard $(VENV)/transformers4)) $(BIN)/pytest -n auto --dist loadfile --no-loadscope-reorder $(ARGS)

manual: $(VENV)/.test
	$(BIN)/pytest -n auto --maxschedchunk 1 tests/manual.py $(ARGS)

# mypy and import-linter need the three top-level folders inside the package, as installed.
lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/lint && rm -rf build/lint/plmx
	cp -r plmx build/lint/ && cp -r experiments data_pipelines launch build/lint/plmx/
	cd build/lint && $(BIN)/mypy --config-file ../../pyproject.toml -p plmx
	cd build/lint && $(BIN)/lint-imports --no-cache ../../pyproject.toml

docs: $(VENV)/.plmx
	$(BIN)/python -m plmx.config.reference > docs/config.md

# What the parity tests and the benchmarks compare with. NEZHA was last in transformers 4.41.2.
oracles: $(VENV)/.oracles
	$(INSTALL) --no-deps --upgrade --target $(VENV)/transformers4 \
		transformers==4.41.2 tokenizers==0.19.1 huggingface_hub==0.23.5

# The TPU compiler, for the tests that compile without a TPU. It needs x86 Linux.
tpu: $(VENV)/.tpu

# The same for GPUs.
cuda: $(VENV)/.cuda

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.plmx: setup.cfg | $(BIN)/python
	$(INSTALL) -e .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.oracles $(VENV)/.tpu $(VENV)/.cuda: $(VENV)/.%: setup.cfg | $(BIN)/python
	$(INSTALL) -e '.[$*]'
	touch $@
