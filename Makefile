# The targets set up .venv on first use. To use an environment that already has torch, with no
# network, name its interpreter: make test PYTHON=python
ifdef PYTHON
ENVIRONMENT :=
INSTALLED := build/installed$(shell $(PYTHON) -c 'import sys; print(sys.prefix)' | tr -c '[:alnum:]\n' -)
else
PYTHON := .venv/bin/python
ENVIRONMENT := .venv/ready
INSTALLED := .venv/installed
endif

SHELL := bash -o pipefail
# So that the build finds the environment's ninja, and `lint` and `wheel` its other programs.
export PATH := $(abspath $(dir $(shell command -v $(PYTHON) || echo $(PYTHON)))):$(PATH)

CLANG_TIDY := clang-tidy-22
SANITIZER_TOOLS := memcheck racecheck initcheck
WHEEL_DIRECTORY := dist
# Shortens each of ninja's command lines to "[3/25] csrc/module.cpp".
SHOW_PROGRESS := sed -u -E 's|^(\[[0-9/]+\]) .* -c .*(csrc/[^ ]*\.c[pu]+).? -o .*|\1 \2|'

.PHONY: demo test test-cpp test-gpu test-install sanitize require-gpu benchmark lint wheel install FORCE

demo: install
	$(PYTHON) -m examples.demo

test: install
	$(PYTHON) -m pytest $(ARGS)

# Needs CMake and GoogleTest.
test-cpp:
	cmake -S tests/cpp -B build/cpp
	cmake --build build/cpp --parallel
	build/cpp/triops_tests --gtest_brief=1

# `make test` skips what needs a GPU. These fail without one, or without the CUDA kernels.
test-gpu sanitize: export FORCE_CUDA := 1

test-gpu: require-gpu test

# Without torch's caching allocator, each tensor is an allocation whose bounds memcheck knows.
sanitize: require-gpu install
	for tool in $(SANITIZER_TOOLS); do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
	    $(PYTHON) -m pytest tests/*/test_kernels.py -k 'gpu or cuda' $(ARGS) || exit; \
	done

require-gpu: $(ENVIRONMENT)
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no GPU")'

# Builds the package in new environments and with broken toolchains. It needs the network.
test-install: $(ENVIRONMENT)
	$(PYTHON) -m pytest -m install $(ARGS)

benchmark: install
	$(PYTHON) -m benchmarks $(ARGS)

# clang-tidy reads the build's compile_commands.json.
lint: install
	ruff format --check .
	ruff check .
	mypy
	find csrc tests/cpp -type f ! -name '*.txt' | xargs clang-format --dry-run --Werror
	@# Only launch() starts kernels. It needs a Context, and the only Context holds the device guard.
	test "$$(grep -rlE '<<<|cudaLaunch\w*Kernel' csrc)" = csrc/common/cuda/launch.cuh
	test "$$(grep -rl 'public Context' csrc)" = csrc/common/torch_utils.h
	find csrc -name '*.cpp' | xargs -P $$(nproc) -n 1 $(CLANG_TIDY) --quiet -p .

# Built from the sdist, so that no stale file gets in, and for the default architectures whatever
# GPU is visible. torch's libraries and the driver come from the user's machine.
wheel: $(ENVIRONMENT)
	rm -rf build/wheel
	$(PYTHON) -m build --sdist --outdir build/wheel
	FORCE_CUDA=1 CUDA_VISIBLE_DEVICES= $(PYTHON) -m pip wheel --verbose --no-deps --no-cache-dir \
	  --wheel-dir build/wheel build/wheel/*.tar.gz 2>&1 | sed -u 's/^ *//' | $(SHOW_PROGRESS)
	auditwheel repair --strip --exclude 'libtorch*.so' --wheel-dir $(WHEEL_DIRECTORY) build/wheel/*.whl

# An editable install, so that the tests run the Python source in this directory.
install: $(INSTALLED)

$(INSTALLED): _triops_build.py pyproject.toml
	$(PYTHON) -m pip install --quiet --no-deps --no-build-isolation --no-index --editable .
	mkdir -p $(@D) && touch $@

# ninja decides what to compile. The file itself changes only when the toolchain does.
_triops_build.py: $(ENVIRONMENT) FORCE
	@echo "Compiling the kernels that are out of date"
	@$(PYTHON) setup.py --quiet build_editable 2>&1 | $(SHOW_PROGRESS)

.venv/ready: requirements-dev.txt
	python3 -m venv .venv
	$(PYTHON) -m pip install --no-compile --requirement requirements-dev.txt
	touch $@
