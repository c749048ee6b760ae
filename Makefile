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
