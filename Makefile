PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
TORCH := $(shell grep '^torch==' constraints.txt)
TORCH_CPU_INDEX := https://download.pytorch.org/whl/cpu

.PHONY: demo test lint stubs constraints bench

demo: $(VENV)/.demo
	$(BIN)/fedsieve demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: $(VENV)/.dev
	$(BIN)/python -m grpc_tools.protoc -Iproto --python_out=proto --pyi_out=proto proto/fedsieve_proto/fedsieve.proto

constraints: $(VENV)/.dev
	{ head -n 1 constraints.txt; $(PIP) freeze --exclude-editable | sed 's/+cpu$$//'; } > constraints.new
	mv constraints.new constraints.txt

# On Linux, PyPI's torch brings gigabytes of CUDA. PyTorch's own index has the CPU build; where that index cannot
# be reached, the next step takes whichever build pip is set up to find.
%/.torch: constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fedsieve needs Python 3.11 or later")'
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install -q --no-deps --no-index '$(TORCH)' 2>/dev/null \
	  || $*/bin/python -m pip install -q --no-deps --retries 1 --timeout 15 --index-url $(TORCH_CPU_INDEX) '$(TORCH)' || true
	touch $@

$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: $(VENV)/.torch pyproject.toml
	$(PIP) install -q -c constraints.txt -e '.[$*]'
	touch $@

PEERS ?= .venv-peers
# Namespaces need root; elsewhere a user namespace stands in for it.
AS_ROOT := $(if $(filter 0,$(shell id -u)),,unshare -r)

bench: $(VENV)/.dev $(PEERS)/.peers
	PEER_PYTHON=$(PEERS)/bin/python $(AS_ROOT) $(BIN)/python -m benchmarks $(ONLY)

$(PEERS)/.peers: $(PEERS)/.torch benchmarks/peers/requirements.txt
	$(PEERS)/bin/python -m pip install -q '$(TORCH)' -r benchmarks/peers/requirements.txt
	touch $@

-include docker/rules.mk
