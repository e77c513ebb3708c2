# On a Mac, coremltools has its native library only up to Python 3.13, and numba only for Apple silicon.
SUITS := import platform, sys; v = sys.version_info[:2]; \
	sys.exit(v < (3, 11) or sys.platform == "darwin" and (v > (3, 13) or platform.machine() != "arm64"))
PYTHON ?= $(firstword $(foreach name,python3 python3.13 python3.12 python3.11,\
	$(shell $(name) -c '$(SUITS)' 2>/dev/null && echo $(name))))
BIN := .venv/bin
DEMO := build/smollm2-135m
OP_CASES := build/op-cases
PYTEST := $(BIN)/pytest -q -n auto --dist loadfile --durations 10
# Runs its argument where Swift is installed, and says so where it is not.
with_swift = $(if $(shell command -v swift),$(1),@echo "Swift is not installed, so this was not run: $(1)")

.PHONY: demo test test-all test-manual test-as-a-mac lint docs site bench clean

demo: .venv/runtime-installed
	$(BIN)/coremill convert HuggingFaceTB/SmolLM2-135M-Instruct -o $(DEMO) --force
	$(BIN)/coremill generate $(DEMO) --prompt "What is the capital of France?"

test: .venv/dev-installed
	$(PYTEST) -m "not slow" --ignore tests/swift

test-all: .venv/dev-installed $(OP_CASES)/recorded
	$(PYTEST) -m slow --ignore tests/swift
	$(PYTEST) -m "not manual" tests/swift
	$(call with_swift,COREMILL_PYTHON='$(CURDIR)/$(BIN)/python' OPENBLAS_NUM_THREADS=1 swift test -q)

test-manual: .venv/dev-installed
	$(BIN)/python -m tools.fetch_models HuggingFaceTB/SmolLM2-360M-Instruct
	$(BIN)/pytest -q tests/swift/test_manual.py -k test_a_page

test-as-a-mac: .venv/dev-installed $(OP_CASES)/recorded
	PYTHONPATH="$(CURDIR)/tests/support/as_a_mac" $(PYTEST) -m "not hub" --ignore tests/swift

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(call with_swift,swift format lint --strict --recursive Package.swift swift tests/swift examples)

docs: .venv/dev-installed
	$(BIN)/python -m tools.rules_page
	$(BIN)/python -m tools.manifest_schema
	$(BIN)/python -m tools.commands_page
	$(BIN)/python -m tools.python_page

site: .venv/dev-installed
	$(BIN)/mkdocs build

bench: .venv/dev-installed
	$(BIN)/python -m benchmarks

clean:
	rm -rf build dist .build .venv

$(OP_CASES)/recorded: tools/record_op_cases.py | .venv/dev-installed
	rm -rf $(OP_CASES)
	$(BIN)/python -m tools.record_op_cases $(OP_CASES)
	touch $@

$(BIN)/python:
	$(if $(PYTHON),,$(error Install Python 3.11 or later: on a Mac, 3.13 at most, for Apple silicon. Or give PYTHON=PATH))
	$(PYTHON) -m venv .venv

.venv/runtime-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/dev-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ .venv/runtime-installed
