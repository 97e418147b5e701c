PYTHON ?= python3
BIN := .venv/bin

.PHONY: install run test test-slow test-old-kit test-gpu gpu-wheels lint

install: .venv/installed

# The product alone. The tests' libraries are some gigabytes more.
.venv/runnable: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable .
	@$(BIN)/python -m compileall -q agent experiments/gpuexp
	@touch $@

.venv/installed: .venv/runnable
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[dev]'
	@touch $@

run: .venv/runnable
	$(BIN)/python -m agent run gpu_cuda_graph_deep --host local

test: install
	$(BIN)/python -m pytest -n 4 --dist loadgroup --durations 15

test-slow: install
	$(BIN)/python -m pytest -m slow -n 4 --dist loadgroup --durations 40

# The kit's own tests on Python 3.9 with torch 2.0, in the conda that .ci/run makes.
test-old-kit:
	@test -n '$(GPU_EXPERIMENT_TEST_CONDA)' || { echo 'Set GPU_EXPERIMENT_TEST_CONDA, as .ci/run does.' >&2; exit 1; }
	OMP_NUM_THREADS=1 PYTHONPATH='$(CURDIR)/experiments' '$(GPU_EXPERIMENT_TEST_CONDA)/envs/myconda/bin/python' -m pytest \
		-q -p no:cacheprovider -c /dev/null --rootdir tests/kit --confcutdir tests/kit --disable-warnings tests/kit

# These two use the machine's own Python and torch, and install nothing into it.
test-gpu:
	@$(PYTHON) tests/gpu $(if $(PART),--part '$(PART)') $(if $(ONLY),--only '$(ONLY)') $(if $(OUT),--out '$(OUT)') \
		$(if $(MINUTES),--minutes '$(MINUTES)') $(if $(REHEARSE),--device cpu)

gpu-wheels:
	@$(PYTHON) tests/gpu/wheels.py '$(PY)' $(WITH)

# Node is needed only here, for the dashboard's linter and type checker.
node_modules/installed: package.json package-lock.json
	npm ci --no-audit --no-fund --silent
	@touch $@

lint: install node_modules/installed
	npm run --silent lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
