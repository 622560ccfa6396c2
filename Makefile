# Each target first installs what it needs, into .venv, .venv-jax or .venv-tff.

PYTHON ?= python3
TFF_PYTHON ?= python3.11
BIN := .venv/bin
PIP_INSTALL := install --disable-pip-version-check --quiet -c requirements/constraints.txt
INSTALL := $(BIN)/pip $(PIP_INSTALL)
PYTEST := $(BIN)/python -m pytest $(PYTEST_FLAGS)
SIDE_BY_SIDE := --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder
# Crashes on S3, and kills of runs and sweeps that each start TensorFlow.
FAULTS := tests/faults tests/cli/test_kills.py tests/results/test_sweep.py
OWN_TARGETS := $(FAULTS) tests/queue tests/ray tests/tff

.PHONY: run install lint format constraints
.PHONY: test test-slow test-jax test-gpu test-faults test-queue test-ray test-tff test-bazel

# Trains on the bundled digits. Pass flags as in: make run FLAGS=--model=cnn
run: install
	$(BIN)/fedtrain train $(FLAGS)

install: .venv/.installed

test: .venv/.installed-dev
	$(PYTEST) $(SIDE_BY_SIDE) $(addprefix --ignore=,$(OWN_TARGETS)) -m "not slow"

test-slow: .venv/.installed-dev
	$(PYTEST) $(SIDE_BY_SIDE) $(addprefix --ignore=,$(OWN_TARGETS)) -m slow

# Every test that computes with a model, again on JAX and without TensorFlow. The models are
# tiny, so optimising their machine code would only add a half to the time.
test-jax: .venv-jax/.installed
	FEDTRAIN_TEST_BACKEND=jax JAX_DISABLE_MOST_OPTIMIZATIONS=1 \
		.venv-jax/bin/python -m pytest $(PYTEST_FLAGS) $(SIDE_BY_SIDE) \
		$(addprefix --ignore=,tests/faults tests/queue tests/ray tests/tff)

# Needs an NVIDIA GPU, and a Python with requirements/jax.txt, "jax[cuda13]", pytest, pytest-xdist,
# pytest-timeout and scikit-learn. The oracles are exact, so products must not round to TF32.
test-gpu:
	FEDTRAIN_TEST_BACKEND=jax FEDTRAIN_TEST_GPU=1 JAX_DEFAULT_MATMUL_PRECISION=highest \
		$(PYTHON) -m pytest --numprocesses=auto --maxprocesses=12 $(PYTEST_FLAGS) tests/gpu \
		$(addprefix tests/backends/,test_jax_kernels.py test_traced_blocks.py) \
		tests/algorithms/test_arithmetic.py

test-faults: .venv/.installed-dev
	$(PYTEST) $(SIDE_BY_SIDE) $(FAULTS)

# Needs what test-ray does, and SLURM with munge. The tests start and end their own daemons.
test-queue: .venv/.installed-dev
	$(BIN)/python -m experiments.benchmark.isolation $(CURDIR)/$(PYTEST) $(SIDE_BY_SIDE) tests/queue

# Needs unshare and ip: Ray runs in a network namespace that has loopback alone.
test-ray: .venv/.installed-dev
	$(BIN)/python -m experiments.benchmark.isolation $(CURDIR)/$(PYTEST) tests/ray

test-tff: .venv/.installed-dev .venv-tff/.installed
	.venv-tff/bin/python -m pytest $(PYTEST_FLAGS) tests/tff \
		tests/legacy/test_checkpoint_utils.py tests/legacy/test_training_loop.py

# BUILD takes third-party packages from the Python on PATH.
test-bazel: export PATH := $(CURDIR)/$(BIN):$(PATH)
test-bazel: .venv/.installed-dev
	bazel --batch test $(BAZEL_FLAGS) //...
	bazel --batch run $(BAZEL_FLAGS) //:own_model -- --total_rounds=2 \
		--root_output_dir=$(CURDIR)/runs --exp_name=bazel

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: .venv/.installed-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

constraints:
	$(PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/pip install --quiet --upgrade -e '.[all]' -r requirements/dev.txt
	sed -i.old '2,$$d' requirements/constraints.txt
	.venv-newest/bin/pip freeze --all --exclude-editable --exclude pip >> requirements/constraints.txt
	rm -r .venv-newest requirements/constraints.txt.old

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: setup.py requirements/constraints.txt | $(BIN)/pip
	@echo "Installing fedtrain and TensorFlow into .venv, which takes a few minutes once."
	$(INSTALL) -e .
	@touch $@

.venv/.installed-dev: .venv/.installed requirements/dev.txt
	$(INSTALL) -e '.[all]' -r requirements/dev.txt
	@touch $@

# Without TensorFlow, to show that the JAX backend needs none.
.venv-jax/.required: requirements/jax.txt requirements/constraints.txt
	$(PYTHON) -m venv .venv-jax
	.venv-jax/bin/pip $(PIP_INSTALL) -r requirements/jax.txt \
		hypothesis pytest pytest-timeout pytest-xdist psutil safetensors scikit-learn
	@touch $@

# TensorFlow Federated's own pins cannot be met any more, so nothing is resolved here.
.venv-tff/.required: requirements/tff.txt
	$(TFF_PYTHON) -m venv .venv-tff
	.venv-tff/bin/pip install --disable-pip-version-check --quiet --no-deps -r requirements/tff.txt
	@touch $@

.venv-jax/.installed .venv-tff/.installed: %/.installed: %/.required setup.py
	$*/bin/pip install --disable-pip-version-check --quiet --no-deps -e .
	@touch $@
