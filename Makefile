PYTHON ?= python3
BIN := .venv/bin
PARALLEL := -n auto --maxprocesses 4 --dist worksteal
export NO_ALBUMENTATIONS_UPDATE := 1
# Tests run side by side, and torch's idle threads would spin on the other tests' cores.
test test-quick test-oldest test-pytorch-lightning: export OMP_WAIT_POLICY := PASSIVE
# pip compiles nothing, and Python keeps what it compiles: most of what is installed is never imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-quick test-oldest test-pytorch-lightning test-integrations test-wheel bench wheel release release-wheel release-git release-oldest release-clusters

demo: .venv/installed-base
	$(BIN)/python -m examples.demo

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --platform linux
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/lint-imports
	$(BIN)/pytest $(PARALLEL)

# For use while working: without mypy, and without the tests that start ranks, servers or programs.
test-quick: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/pytest $(PARALLEL) -m "not slow"

# The tests that depend on Lightning's internals, on the oldest release that pyproject.toml admits.
OLDEST := $(shell sed -n 's/.*"lightning>=\([0-9.]*\),.*/\1/p' pyproject.toml)
test-oldest: .venv/installed-dev
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target .venv/oldest \
		lightning==$(OLDEST) pytorch-lightning==$(OLDEST)
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/pytest $(PARALLEL) \
		tests/engine tests/generic/test_stream.py tests/text/test_ranks.py \
		tests/tabular/test_datamodule.py::test_the_example_learns_from_yaml

# The manual and the API reference. A broken link or anchor fails the build.
docs: .venv/installed-dev
	rm -rf docs/api
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs out/docs

# The device checks and timings on CUDA. A Python that can import the package is used as it is, so no network is needed.
.PHONY: gpu
gpu:
	@if $(PYTHON) -c "from lightning_data_kit import *" 2>/dev/null; then $(PYTHON) -m benchmarks.gpu $(ARGS); \
	else $(MAKE) .venv/installed-base && $(BIN)/python -m benchmarks.gpu $(ARGS); fi

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

.venv/installed-%: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable ".$(if $(filter base,$*),,[$*])"
	touch $@

# Starts a command in a folder outside the checkout, which has the tests and is removed afterwards.
OUTSIDE = folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && cd "$$folder" && ln -s "$(CURDIR)/tests" .

# The tests that run Trainers hardest, with their imports rewritten to Lightning's other package.
TRAINER_TESTS := $(addprefix tests/engine/test_,trainer.py checkpointing.py resume*.py prediction_writer.py) \
	tests/engine/ranks
test-pytorch-lightning: .venv/installed-dev
	$(OUTSIDE) && rm tests && cp -R "$(CURDIR)/tests" "$(CURDIR)/examples" "$(CURDIR)/pyproject.toml" . \
		&& find tests -name '*.py' ! -name test_packages.py -exec perl -pi -e 's/lightning\.pytorch/pytorch_lightning/g' {} + \
		&& "$(CURDIR)/$(BIN)/pytest" $(PARALLEL) $(TRAINER_TESTS)

# The tests with real transformers models and Hydra. These two hold tokenizers and OmegaConf back at older releases, so
# they go beside the environment, not into it.
test-integrations: .venv/installed-dev
	$(BIN)/pip install --quiet --no-compile --upgrade --target .venv/integrations transformers hydra-core
	PYTHONPATH=$(CURDIR)/.venv/integrations HF_HUB_OFFLINE=1 $(BIN)/pytest \
		tests/text/test_transformers.py tests/text/test_hugging_face.py tests/engine/test_arguments.py

# setuptools would also pack the deleted modules that an old build/ still holds.
wheel:
	rm -rf build dist
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir dist .

# The wheel trains, beside the dependencies that are installed already.
test-wheel: wheel .venv/installed-dev
	$(OUTSIDE) && "$(CURDIR)/$(BIN)/pip" install --quiet --no-deps --target . "$(CURDIR)"/dist/*.whl \
		&& "$(CURDIR)/$(BIN)/python" -m tests.installed

# Each of these makes a fresh environment with its own torch, which takes several GB and some minutes.
release: release-wheel release-git release-oldest release-clusters

release-wheel: wheel
release-wheel: PACKAGE = "$(CURDIR)"/dist/*.whl
release-git: PACKAGE = "git+file://$(CURDIR)"
release-wheel release-git:
	$(OUTSIDE) && $(PYTHON) -m venv env && env/bin/pip install --quiet --no-compile $(PACKAGE) \
		&& env/bin/python -m tests.installed && env/bin/ldk --help

# All the tests, with every dependency at its lower bound.
release-oldest:
	$(OUTSIDE) && $(PYTHON) -m venv env && . env/bin/activate && pip install --quiet uv && cd "$(CURDIR)" \
		&& uv pip compile --resolution lowest-direct --no-deps --no-annotate --extra s3 --extra gcs pyproject.toml \
			--output-file "$$folder/bounds.txt" \
		&& uv pip install --quiet --constraint "$$folder/bounds.txt" --editable ".[dev,gcs]" \
		&& pytest $(PARALLEL)

# Ray Train loses a worker, and torchrun changes its world size. Ray probes cloud metadata addresses when it starts, so
# this runs in Linux namespaces that have nothing but loopback. Ray goes beside the environment, not into it.
release-clusters: .venv/installed-dev
	$(BIN)/pip install --quiet --no-compile --upgrade --target .venv/ray "ray[train]" \
		--constraint <($(BIN)/pip list --format=freeze --exclude-editable)
	PYTHONPATH=$(CURDIR)/.venv/ray unshare --map-root-user --net --uts sh -c \
		'ip link set lo up && hostname localhost && $(BIN)/pytest tests/clusters/release_*.py'
release-clusters: SHELL := bash
