WHEELS := docker/wheels
# Wheels are for the image, whatever this machine runs.
IMAGE_PYTHON ?= $(shell cat .python-version)
IMAGE_ARCH ?= $(subst arm64,aarch64,$(shell uname -m))
IMAGE_PLATFORMS = manylinux2014 $(addprefix manylinux_2_,17 24 26 27 28 31 34)
DOWNLOAD = $(PYTHON) -m pip --disable-pip-version-check download -q --dest $(WHEELS) --find-links $(WHEELS) \
  --only-binary :all: --python-version $(IMAGE_PYTHON) $(IMAGE_PLATFORMS:%=--platform %_$(IMAGE_ARCH))

.PHONY: up wheels test-compose

up:
	docker compose -f docker/compose.yaml $(if $(PROJECT),-f docker/own-task.yaml) config --format json \
	  | $(PYTHON) docker/scripts/scale.py | docker compose -f - up --remove-orphans

# With BASE_HAS_TORCH=1, torch is left out.
wheels:
ifndef BASE_HAS_TORCH
	@$(DOWNLOAD) --no-deps --index-url $(TORCH_INDEX) '$(TORCH)'
endif
	@$(PYTHON) docker/scripts/requirements.py $(if $(BASE_HAS_TORCH),| grep -v '^torch>') \
	  | $(DOWNLOAD) -c constraints.txt -r /dev/stdin

test-compose: $(VENV)/.dev
	$(BIN)/python -m pytest -m compose --timeout 900 --durations 5 tests/docker
