# Every target installs what it needs under $(TOOLS), outside the checkout.
TOOLS := $(or $(REQUEUE_TEST_TOOLS),/var/tmp/requeue-bridge-tools-$(shell id -u))
export PATH := $(TOOLS)/venv/bin:$(PATH)
PROTOC := $(TOOLS)/stubs-venv/bin/python -m grpc_tools.protoc -Iproto proto/bridge_client/v1/bridge.proto
PYTEST := pytest --dist worksteal
# These tiers mostly wait for a clock, so they run beside the others, on more workers than there are cores.
WAITING := tests/cluster tests/agent
WORKERS ?= 8
# What reaches into Lightning's loops, checkpoints and loggers, and so depends on its version. Of the sweeps,
# one that stops each configuration at every batch, and one that kills it, pass through all of that.
# Workers, generators and samplers are PyTorch's, so one configuration of them is enough.
ON_OLDEST := $(patsubst %,tests/lightning/test_%.py,callback evaluations exact finished format_1 patches periodic ranks storage) \
	-k 'not (stopped_at_every_batch and not one_run or chain_of_stops or save_at_every_step \
	or test_evaluations and not in_pieces \
	or one_run and (workers and not augmenting or generator or sampler or place))'
QUICK := tests/simulation tests/unit \
	$(patsubst %,tests/agent/test_%.py,alerts bad_clients bridge commands history imports loops stages) \
	$(patsubst %,tests/lightning/test_%.py,callback format_1 patches)

.PHONY: demo quick test test-full test-waiting test-busy simulation lint stubs diagram
.PHONY: benchmarks scale campaign goodput week plot tools

demo:
	scripts/install-test-tools --venv-only
	bridge-agent rehearse --stop-after 3s --finish -- python examples/train.py

quick:
	scripts/install-test-tools --venv-only
	ruff check .
	ruff format --check .
	mypy --strict
	$(PYTEST) -q -n 5 -k 'not a_planted_fault' $(QUICK)

simulation:
	scripts/install-test-tools --venv-only
	python -m tests.simulation $(SIMULATION)

test: tools
	$(MAKE) --no-print-directory --jobs=2 --keep-going test-waiting test-busy

test-full:
	$(MAKE) --no-print-directory test PYTEST="$(PYTEST) -m ''" ON_OLDEST=tests/lightning

# It ends first, so the oldest Lightning follows it.
test-waiting:
	$(PYTEST) -n $(WORKERS) $(WAITING)
	PYTHONPATH=$(TOOLS)/oldest-lightning TEST_LIGHTNING_PACKAGE=pytorch_lightning $(PYTEST) -n 2 $(ON_OLDEST)

test-busy:
	$(PYTEST) -n 4 $(WAITING:%=--ignore=%)

# Installs nothing, and takes the caller's Python: the venv's PyTorch is for CPUs. A GPU machine need not have the
# plugins that pyproject.toml and tests/conftest.py count on, so neither is read.
.PHONY: test-gpu
test-gpu:
	PATH="$${PATH#$(TOOLS)/venv/bin:}" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python3 -m pytest -c /dev/null --rootdir=. \
		--confcutdir=tests/gpu --import-mode=importlib -p no:cacheprovider -v -s -rsfE -k on_$(or $(DEVICE),cuda) \
		tests/gpu$(if $(PART),/test_$(PART).py)

lint: tools
	ruff check .
	ruff format --check .
	mypy --strict
	shellcheck .ci/run scripts/* pyxis_hooks/*.sh examples/*.sh --shell=bash examples/*.sbatch
	out=$$(mktemp -d) && $(PROTOC) --python_out=$$out --pyi_out=$$out --grpc_python_out=$$out \
		&& diff -r -x '__*' $$out/bridge_client/v1 bridge_client/v1 && rm -r $$out

stubs: tools
	$(PROTOC) --python_out=. --pyi_out=. --grpc_python_out=.

diagram:
	scripts/install-test-tools --venv-only
	python -m tests.rig.diagram

benchmarks: tools
	python -m benchmarks

scale:
	scripts/install-test-tools --venv-only
	python -m benchmarks.scale $(RANKS)

campaign: tools
	python -m benchmarks.campaign $(CAMPAIGN)

goodput: tools
	python -m benchmarks.goodput $(GOODPUT)

week:
	scripts/install-test-tools --venv-only
	python -m benchmarks.week $(WEEK)

plot:
	python3 -m benchmarks.goodput.plot

tools:
	scripts/install-test-tools
