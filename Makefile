# Every target installs what it lacks. PYTHON=/path/to/python uses an environment that already has
# PyTorch instead of .venv; JOBS=N sets how many files are compiled at once.
PYTHON := $(CURDIR)/.venv/bin/python
override PYTHON := $(abspath $(or $(shell command -v $(PYTHON)),$(PYTHON)))
JOBS := $(shell scripts/jobs)
export PYTHON JOBS

BUILD := build/dev
COMPILE := cmake --build $(BUILD) --parallel $(JOBS)

.PHONY: demo demo-edge demo-sites build wheel test lint format bench fuzz sanitize stress families docs compare-release versions gpu-deps gpu-build gpu-check configure lint-tools
.NOTPARALLEL:

demo: configure
	$(COMPILE) --target farspan_python
	rm -rf out/demo
	$(PYTHON) -m farspan train --model tiny --data examples/demo/sample.txt --out out/demo \
	    --nproc 2 --grad-wire fp8 --steps 200 --batch 16 --seq-len 128 --lr 3e-3 --warmup 10
	$(PYTHON) -m farspan generate --model out/demo/model --prompt "The " --max-tokens 120

demo-edge: configure
	$(COMPILE) --target farspan_python
	scripts/demo-edge

demo-sites: configure
	scripts/python-env test
	$(COMPILE) --target farspan_python
	scripts/demo-sites

build: configure
	$(COMPILE)
	[ ! -e $(BUILD)/farspan-mpi ] || ln -sf $(CURDIR)/$(BUILD)/farspan-mpi $(dir $(PYTHON))

wheel:
	scripts/system-packages
	scripts/python-env build
	scripts/wheel dist

test: build
	scripts/python-env build test
	ctest --test-dir $(BUILD) --output-on-failure --parallel $(JOBS)
	$(PYTHON) -m pytest tests

lint: lint-tools
	scripts/lint

format: lint-tools
	scripts/lint --format

bench: configure
	scripts/python-env test
	$(COMPILE) --target codec_bench farspan_python
	$(BUILD)/bench/codec_bench
	$(PYTHON) -m bench $(SUITES)

fuzz:
	scripts/system-packages fuzz
	scripts/python-env
	tests/fuzz/run

sanitize:
	scripts/system-packages
	scripts/python-env
	scripts/sanitize

# ARGS goes to the script; see its --help.
stress: configure
	scripts/python-env test
	$(COMPILE) --target farspan_python
	PYTHONPATH=. $(PYTHON) tests/stress.py $(ARGS)

# ARGS goes to the script; see its --help.
families: configure
	scripts/python-env test
	$(COMPILE) --target farspan_python
	PYTHONPATH=. $(PYTHON) tests/compare_families.py $(ARGS)

docs: configure
	$(COMPILE) --target farspan_python
	$(PYTHON) scripts/flag_reference.py > docs/flags.md

# ARGS goes to the script; see its --help.
compare-release: configure
	scripts/python-env test
	$(COMPILE) --target farspan_python
	$(PYTHON) tests/compare_release.py $(ARGS)

TORCH := 2.11

versions:
	scripts/system-packages
	scripts/python-env
	scripts/versions $(TORCH)

DEPS := build/gpu-deps
DEVICE := cuda

gpu-deps: configure
	scripts/gpu-deps $(DEPS)

# Installs nothing. Without .venv or PYTHON=, it uses python3. ROWS names the rows to run.
gpu-check:
	PYTHON=$(wildcard $(PYTHON)) scripts/gpu-check $(DEPS) --device $(DEVICE) $(ROWS)

gpu-build:
	PYTHON=$(wildcard $(PYTHON)) scripts/gpu-check $(DEPS) --build-only

configure:
	@scripts/system-packages
	@scripts/python-env
	cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING -DFARSPAN_DEVELOP=ON \
	    -DPython_EXECUTABLE=$(PYTHON)

lint-tools:
	@scripts/system-packages lint
	@scripts/python-env test lint
