PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
STUBS_OUT ?= client

SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
APT := $(SUDO) apt-get update -qq && \
	$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends
INSTALL_REDIS := $(if $(filter Darwin,$(shell uname)),brew install redis,$(APT) redis-server)

.PHONY: demo test lint stubs

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

# The tests start hundreds of processes, each of which would compile casi where Python may not cache.
# They also spend much of their time waiting, so three workers suit two cores.
test: $(VENV)/.test
	which redis-server || ($(INSTALL_REDIS))
	$(BIN)/python -m compileall -q client server
	$(BIN)/pytest --numprocesses=3 --dist=loadfile

lint: $(VENV)/.lint .tools/buf/.ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	.tools/buf/node_modules/.bin/buf lint
	rm -rf build/stubs && mkdir -p build/stubs
	$(MAKE) stubs STUBS_OUT=build/stubs
	diff -r -x __init__.py -x __pycache__ build/stubs/casi/v1 client/casi/v1

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

# One for each extra, such as .venv/.test
$(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

.tools/buf/.ready:
	npm install --silent --prefix $(@D) @bufbuild/buf@1.76.0
	touch $@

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

dashboard: $(VENV)/.test-deploy
	$(BIN)/python deploy/grafana/dashboard.py > deploy/grafana/casi.json

DEPLOY_PROGRAMS := buildah haproxy nginx prometheus redis-server

# Needs Debian, root and micromamba, and no container engine.
test-deploy: $(VENV)/.test $(VENV)/.test-deploy .tools/deploy/.ready .tools/debian/.ready
	which $(DEPLOY_PROGRAMS) || ($(APT) $(DEPLOY_PROGRAMS))
	PATH="$(CURDIR)/.tools/deploy/bin:$$PATH" $(BIN)/pytest tests/deploy

test-packaging: $(VENV)/.test
	which redis-server || ($(INSTALL_REDIS))
	$(BIN)/pytest tests/packaging

.tools/deploy/.ready:
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge \
		docker-compose kustomize grpcurl etcd nginx kubernetes-server kubernetes-client
	touch $@

# The tests build the image on this tree, in place of a base image from a registry.
.tools/debian/.ready:
	which debootstrap || ($(APT) debootstrap)
	rm -rf $(@D)
	debootstrap --variant=minbase --include=python3-venv,ca-certificates bookworm $(@D)
	touch $@

.PHONY: test-trl test-verl

OLDEST_TRL := .venv-trl/oldest
OLDEST_TRANSFORMERS := .venv-verl/oldest
PROBE_TESTS := $(addprefix tests/llm/test_,chat.py decoding.py families.py probe.py)

# The newest TRL that the extra allows, then the oldest, which PYTHONPATH puts in front of it.
test-trl: .venv-trl/.ready
	.venv-trl/bin/pytest tests/trainers/trl
	PYTHONPATH="$(CURDIR)/$(OLDEST_TRL)" .venv-trl/bin/pytest tests/trainers/trl

# The probe must run in a verl job: on the newest transformers that verl allows, then the oldest.
test-verl: .venv-verl/.ready
	which redis-server || ($(INSTALL_REDIS))
	.venv-verl/bin/pytest tests/trainers/verl
	.venv-verl/bin/pytest $(PROBE_TESTS)
	PYTHONPATH="$(CURDIR)/$(OLDEST_TRANSFORMERS)" .venv-verl/bin/pytest $(PROBE_TESTS)

.venv-trl/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.13.0
	$(@D)/bin/pip install --quiet --editable ".[trl,training-benchmark]" hypothesis pytest pytest-asyncio
	$(@D)/bin/pip install --quiet --no-deps --upgrade --target $(OLDEST_TRL) trl==1.16.0
	touch $@

.venv-verl/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.13.0
	$(@D)/bin/pip install --quiet --editable ".[llm]" hypothesis pytest pytest-asyncio \
		verl==0.9.1 TransferQueue==0.1.11 cachetools fastapi pillow uvicorn
	$(@D)/bin/pip install --quiet --no-deps --upgrade --target $(OLDEST_TRANSFORMERS) \
		transformers==5.5.3
	touch $@

.PHONY: test-skyrl test-tinker test-verl-classic

# Each trainer goes in a folder of its own over verl's environment, with only what its code imports.
PACKAGES_skyrl := skyrl==0.5.0 skyrl-gym==0.4.0 cloudpathlib jaxtyping loguru pybase64 wadler-lindig
PACKAGES_tinker := tinker-cookbook==0.8.1 tinker==0.43.0 blobfile chz lxml pycryptodomex pyqwest \
	termcolor tiktoken tml-renderers zstandard
PACKAGES_verl-classic := verl==0.4.1 'setuptools<81'

test-skyrl test-tinker test-verl-classic: test-%: .venv-verl/trainers/%/.ready
	PYTHONPATH="$(CURDIR)/$(<D)" .venv-verl/bin/pytest tests/trainers/adapters/test_$(subst -,_,$*).py

# SkyRL asks for Python 3.12, and the part of it that is tested runs on 3.11.
.venv-verl/trainers/%/.ready: .venv-verl/.ready
	.venv-verl/bin/pip install --quiet --no-deps --ignore-requires-python --upgrade --target $(@D) \
		$(PACKAGES_$*)
	touch $@

.PHONY: test-llm

test-llm: .venv-llm/.ready
	.venv-llm/bin/pytest tests/llm

.venv-llm/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.13.0
	$(@D)/bin/pip install --quiet --editable ".[llm,plot]" captum hypothesis pytest pytest-asyncio
	touch $@
