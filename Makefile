MAIN := .venv/bin
PYTHON_VERSION := $(shell cat .python-version)
ADDONS_PYTHON_VERSION := 3.11
# uv finds or downloads each interpreter. Where it is not installed, it gets an environment of its own.
UV := $(or $(shell command -v uv),.venv-uv/bin/uv)
HAS_NVIDIA_GPU := $(shell nvidia-smi --list-gpus 2>/dev/null | grep -m1 '^GPU')
IN_PARALLEL := -n 2 --dist load --maxschedchunk 1
# `make bench TORCH=path/to/python JAX=path/to/python` adds Accelerate and Keras on JAX as peers.
TORCH ?=
JAX ?=

.PHONY: train test test-distributed test-gpu test-addons test-hub chaos lint bench constraints

train: .venv/installed $(if $(HAS_NVIDIA_GPU),.venv/installed-cuda)
	$(MAIN)/python -m tfga.train --gin_file=configs/tiny_lm.gin --model_dir=runs/tiny_lm

test: .venv/installed
	$(MAIN)/pytest $(IN_PARALLEL) -m "not distributed"

test-distributed: .venv/installed
	$(MAIN)/pytest $(IN_PARALLEL) -m distributed

GPU_TESTS := tests/accumulation tests/checkpoint/test_resume.py tests/fit tests/objectives \
	tests/devices/test_gpu_policy.py tests/trainer/test_trainer.py

test-gpu: .venv/installed $(if $(HAS_NVIDIA_GPU),.venv/installed-cuda)
	TFGA_TEST_GPU=1 $(MAIN)/pytest $(IN_PARALLEL) $(GPU_TESTS)
	TFGA_TEST_GPU=1 TFGA_TEST_TOPOLOGY=2 $(MAIN)/pytest $(IN_PARALLEL) $(GPU_TESTS)

test-addons: .venv-addons/installed
	.venv-addons/bin/pytest $(IN_PARALLEL) tests/test_addons.py \
		tests/accumulation/test_accumulator.py tests/checkpoint/test_resume.py \
		tests/devices/test_rewrites.py tests/engine/test_xla.py tests/trainer/test_trainer.py \
		tests/data/test_partitioning.py::test_lengths_round_up_but_never_past_the_longest_or_the_token_limit \
		"tests/test_topologies.py::test_marked_tests_pass[2]"

test-hub: .venv-hub/installed
	.venv-hub/bin/pytest $(IN_PARALLEL) tests/tasks/pretrained

FAULT_COUNT ?= 20
STORE ?= local
chaos: .venv/installed $(if $(filter s3,$(STORE)),.venv-seaweedfs/bin/weed)
	$(MAIN)/python tools/chaos.py --fault_count=$(FAULT_COUNT) --store=$(STORE)

# The S3 server of the tests and of `make chaos STORE=s3`.
test-distributed: .venv-seaweedfs/bin/weed
.venv-seaweedfs/bin/weed:
	micromamba create --quiet --yes --prefix=$(CURDIR)/.venv-seaweedfs --channel=conda-forge seaweedfs

lint: .venv/installed
	$(MAIN)/ruff check .
	$(MAIN)/ruff format --check .
	$(MAIN)/mypy
	$(MAIN)/lint-imports

BENCH = $(MAIN)/python tools/bench.py $(if $(TORCH),--torch_python=$(TORCH)) \
	$(if $(JAX),--jax_python=$(JAX))

bench: .venv/installed $(if $(HAS_NVIDIA_GPU),.venv/installed-cuda)
	$(BENCH)
	$(BENCH) quick --job_seconds=60

# Moves every pin in requirements/ to the latest release that pyproject.toml allows.
constraints: | $(UV)
	$(call write_constraints,main,$(PYTHON_VERSION),dev cuda)
	$(call write_constraints,hub,$(PYTHON_VERSION),hub test)
	$(call write_constraints,addons,$(ADDONS_PYTHON_VERSION),addons test)

# Arguments: the constraint file's name, the Python version, the extras.
write_constraints = $(UV) pip compile pyproject.toml --quiet --upgrade --no-annotate \
	--custom-compile-command="make constraints" --python-version=$(2) $(addprefix --extra=,$(3)) \
	--output-file=requirements/$(1).txt

# Argument: the Python version. PYENV_VERSION selects it in pyenv's shims, where there are any.
create_environment = PYENV_VERSION=$(1) $(UV) venv --quiet --clear --no-project --python=$(1) $(@D)

# Arguments: the constraint file's name, the extras.
install_extras = $(UV) pip install --quiet --compile-bytecode --python=$(@D) \
	--constraint=requirements/$(1).txt --editable=. --requirement=pyproject.toml \
	$(addprefix --extra=,$(2)) && touch $@

.venv/installed: requirements/main.txt pyproject.toml .python-version | $(UV)
	$(call create_environment,$(PYTHON_VERSION))
	$(call install_extras,main,dev)

.venv/installed-cuda: .venv/installed
	$(call install_extras,main,cuda)

.venv-hub/installed: requirements/hub.txt pyproject.toml .python-version | $(UV)
	$(call create_environment,$(PYTHON_VERSION))
	$(call install_extras,hub,hub test)

.venv-addons/installed: requirements/addons.txt pyproject.toml | $(UV)
	$(call create_environment,$(ADDONS_PYTHON_VERSION))
	$(call install_extras,addons,addons test)

# From the root directory, because pyenv's `python3` fails here unless it has .python-version's.
.venv-uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.venv-uv"
	.venv-uv/bin/pip install --quiet uv
