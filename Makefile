PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
STUBS_OUT ?= client

.PHONY: demo test lint stubs

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

test: $(VENV)/.test
	$(BIN)/pytest

# Stubs from this generator import on protobuf 5, 6 and 7. Newer ones do not.
.venv-stubs/.ready:
	$(PYTHON) -m venv .venv-stubs
	.venv-stubs/bin/pip install --quiet grpcio-tools==1.71.0 mypy-protobuf==3.6.0
	touch $@

stubs: .venv-stubs/.ready
	PATH="$(CURDIR)/.venv-stubs/bin:$$PATH" python -m grpc_tools.protoc -Iproto \
		--python_out=$(STUBS_OUT) --grpc_python_out=$(STUBS_OUT) --mypy_out=$(STUBS_OUT) \
		proto/casi/v1/*.proto

.PHONY: dashboard test-deploy test-packaging

dashboard: $(VENV)/.deploy
	$(BIN)/python deploy/grafana/dashboard.py > deploy/grafana/casi.json

# Needs Debian, root and micromamba, and no container engine.
test-deploy: $(VENV)/.deploy .tools/deploy/.ready .tools/debian/.ready
	which buildah prometheus redis-server || ($(APT) buildah prometheus redis-server)
	PATH="$(CURDIR)/.tools/deploy/bin:$$PATH" $(BIN)/pytest tests/deploy

test-packaging: $(VENV)/.test
	$(BIN)/pytest tests/packaging

APT := apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends

$(VENV)/.deploy: $(VENV)/.test
	$(BIN)/pip install --quiet --editable ".[test-deploy]"
	touch $@

.tools/deploy/.ready:
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge \
		docker-compose kustomize grpcurl etcd kubernetes-server kubernetes-client
	touch $@

# The tests build the image on this tree, in place of a base image from a registry.
.tools/debian/.ready:
	which debootstrap || ($(APT) debootstrap)
	rm -rf $(@D)
	debootstrap --variant=minbase --include=python3-venv,ca-certificates bookworm $(@D)
	touch $@
