PYTHON ?= python3
BIN := .venv/bin
export NO_ALBUMENTATIONS_UPDATE := 1

.PHONY: demo test test-oldest bench

demo: .venv/installed-base
	$(BIN)/python -m examples.demo

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

# The tests that depend on Lightning's internals, on the oldest release that pyproject.toml admits.
OLDEST := $(shell sed -n 's/.*"lightning>=\([0-9.]*\),.*/\1/p' pyproject.toml)
test-oldest: .venv/installed-dev
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/oldest lightning==$(OLDEST)
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/pytest -n auto --maxprocesses 4 \
		tests/engine/test_resume.py tests/engine/test_checkpointing.py tests/engine/test_contract.py \
		tests/generic/test_stream.py

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

.venv/installed-%: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".$(if $(filter base,$*),,[$*])"
	touch $@
