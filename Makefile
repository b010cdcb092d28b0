# Each target sets up what it needs in $(VENV). TORCH picks the version: `make test TORCH=2.10.0`,
# or `TORCH=` for whichever the environment has, or else the newest.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0

export PATH := $(abspath $(VENV))/bin:$(PATH)
PY := $(VENV)/bin/python
PIP := $(PY) -m pip --disable-pip-version-check install --quiet
TOOLS := $(VENV)/.tools-$(TORCH)
SOURCES := setup.py pyproject.toml CMakeLists.txt $(shell find csrc -type f)
NATIVE := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')

.PHONY: demo test test-slow bench results lint format gpu-check gpu-rehearsal release-check clean
.PRECIOUS: $(VENV)/.extra-%

demo: $(VENV)/.extra-examples
	$(PY) -m zogx
	$(PY) examples/digits.py

test: $(VENV)/.extra-test
	$(PY) -m pytest -q

# Needs nvcc, the network, and Debian's qemu-user, g++-aarch64-linux-gnu and libsimde-dev.
test-slow: $(VENV)/.extra-test
	$(PY) -m pytest -q -m 'slow or download'

bench: $(VENV)/.extra-bench
	$(PY) -m bench
	$(PY) -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 -m bench.sharded

results: $(VENV)/.extra-bench
	$(PY) -m bench.results

lint: $(VENV)/.extra-lint
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE)
	$(VENV)/bin/lint-imports --no-cache
	$(PY) -m mypy

format: $(VENV)/.extra-lint
	$(PY) -m ruff format .
	$(VENV)/bin/clang-format -i $(NATIVE)

# One wheel on the CPU build, the oldest and the newest torch, and then the sdist and a git URL.
RELEASE ?= torch==2.13.0 torch==2.10.0 torch
release-check: $(TOOLS)
	$(PIP) build
	$(PY) tests/release.py $(RELEASE)

# For a GPU machine. It uses $(PYTHON) and its packages as they are, and needs no network.
gpu-check: export PATH := $(subst $(abspath $(VENV))/bin:,,$(PATH))
gpu-check:
	$(PYTHON) tests/gpu_check.py

gpu-rehearsal: $(VENV)/.extra-test
	$(PY) tests/gpu_check.py --device cpu

clean:
	rm -rf build dist out zogx/*.so *.egg-info $(VENV)/.built

$(TOOLS):
	test -x $(PY) || $(PYTHON) -m venv $(VENV)
	$(PIP) '$(if $(TORCH),torch==$(TORCH),torch>=2.10)' 'setuptools>=70.1' pybind11 cmake ninja numpy
	rm -f $(VENV)/.tools-*
	touch $@

$(VENV)/.built: $(TOOLS) $(SOURCES)
	@echo "building zogx; where there is nvcc this takes a few minutes, unless ZOGX_CUDA=0"
	$(PIP) --no-build-isolation --no-deps --editable .
	touch $@

$(VENV)/.extra-%: $(TOOLS) pyproject.toml | $(VENV)/.built
	$(PIP) --no-build-isolation --editable '.[$*]'
	touch $@
