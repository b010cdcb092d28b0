# Each target sets up what it needs in $(VENV). TORCH picks the version: `make test TORCH=2.10.0`,
# or `TORCH=` for whichever the environment has, or else the newest.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0

export PATH := $(abspath $(VENV))/bin:$(PATH)
# pip compiles no bytecode here, which saves a minute. So Python has to keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE
PY := $(VENV)/bin/python
PIP := $(PY) -m pip --disable-pip-version-check install --quiet --no-compile
# Only for this machine's cards, if any, unless the environment says otherwise.
CARDS := $(if $(ZOGX_CUDA)$(ZOGX_CUDA_ARCHITECTURES),,ZOGX_CUDA_ARCHITECTURES=native)
BUILD := $(PIP) --no-build-isolation --editable
TOOLS := $(VENV)/.tools-$(TORCH)
SOURCES := setup.py pyproject.toml CMakeLists.txt $(shell find csrc -type f)
NATIVE := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')

.PHONY: demo test test-slow bench results lint format docs gpu-check gpu-rehearsal release-check clean
.PRECIOUS: $(VENV)/.extra-%

demo: $(VENV)/.extra-examples
	@$(PY) examples/swingup.py --plot out/swingup.png

# Two workers with threads of their own would wait on each other. Tests of threading set a count.
test: $(VENV)/.extra-test
	OMP_NUM_THREADS=1 $(PY) -m pytest -q -n 2 --dist loadfile

# Needs nvcc, the network, and Debian's qemu-user, g++-aarch64-linux-gnu and libsimde-dev.
test-slow: $(VENV)/.extra-test-slow
	ZOGX_CUDA=1 $(BUILD) . --no-deps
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

docs: $(VENV)/.extra-docs
	$(PY) -m sphinx --quiet --fail-on-warning --fresh-env docs out/docs

# A wheel and a git URL, beside the lowest and the newest versions of torch and the extras.
RELEASE ?= lowest torch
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
	rm -rf build dist out zogx/*.so *.egg-info $(VENV)/.extra-*

$(TOOLS):
	@echo "installing torch and the build tools into $(VENV)"
	@test -x $(PY) || $(PYTHON) -m venv $(VENV)
	@$(PIP) '$(if $(TORCH),torch==$(TORCH),torch>=2.10)' 'setuptools>=70.1' pybind11 cmake ninja numpy
	@rm -f $(VENV)/.tools-*
	@touch $@

$(VENV)/.extra-%: $(TOOLS) $(SOURCES)
	@echo "installing zogx[$*]; the CPU kernels take a minute to compile, and CUDA's a few more"
	@$(CARDS) $(BUILD) '.[$*]'
	@touch $@
