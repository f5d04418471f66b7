# The version in .python-version, the newest that Ray has a build for, or else the default. The last try is from
# outside this folder, where pyenv does not insist on that version.
WHERE := -c 'import sys; print(sys.executable)' 2>/dev/null
ifndef PYTHON
PYTHON := $(shell python$$(cat .python-version) $(WHERE) || python3 $(WHERE) || (cd / && python3 $(WHERE)) || echo python3)
endif
NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 14) and "fedsieve needs Python 3.14 or later")'
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
TORCH := $(shell grep '^torch==' constraints.txt)
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu

.PHONY: demo test lint stubs docs constraints bench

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

docs: $(VENV)/.dev
	$(BIN)/python docs/api.py

# Without the libraries of CUDA, which each build of torch pins for itself.
constraints: $(VENV)/.dev
	{ head -n 1 constraints.txt; $(PIP) freeze --exclude-editable | sed -E 's/\+\w+$$//; /^(cuda-|nvidia-|triton=)/d'; } > constraints.new
	mv constraints.new constraints.txt

# On Linux, PyPI's torch brings gigabytes of CUDA. PyTorch's own index has the CPU build; where that index cannot
# be reached, the next step takes whichever build pip is set up to find.
%/.torch: constraints.txt
	@$(PYTHON) $(NEW_ENOUGH)
	$*/bin/python $(NEW_ENOUGH) 2>/dev/null || $(PYTHON) -m venv $(if $(wildcard $*/pyvenv.cfg),--clear) $*
	$*/bin/python -m pip install -q --no-deps --no-index '$(TORCH)' 2>/dev/null \
	  || $*/bin/python -m pip install -q --no-deps --retries 1 --timeout 15 --index-url $(TORCH_INDEX) '$(TORCH)' 2>/dev/null \
	  || echo "$(TORCH_INDEX) cannot be reached, so torch comes from pip's usual index"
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
