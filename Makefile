PYTHON ?= python3
BIN := .venv/bin
VENV := .venv/.installed

.PHONY: demo test lint unit core-scenarios scenarios e2e-real test-gpu soak bench bench-scaling dist test-dist up down crds

demo: $(VENV)
	$(BIN)/python -m e2e run -- $(BIN)/python -m e2e.demo

test: lint unit core-scenarios

unit: $(VENV)
	$(BIN)/python -c 'from e2e.cluster.tools import tools; tools()'
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile

core-scenarios: $(VENV)
	$(BIN)/python -m e2e.scenarios core

scenarios: $(VENV)
	$(BIN)/python -m e2e.scenarios all

e2e-real: $(VENV)
	$(BIN)/python -m e2e.real

test-gpu: $(VENV)
	$(BIN)/pytest --quiet --capture=no e2e/gpu

soak: $(VENV)
	$(BIN)/python -m tests.simulation
	$(BIN)/python -m e2e.soak

bench: $(VENV)
	$(BIN)/python -m e2e.bench

bench-scaling: $(VENV)
	$(BIN)/python -m e2e.bench.scaling $(TRACES)

dist: $(VENV)
	$(BIN)/python -m e2e.dist

test-dist: $(VENV)
	$(BIN)/pytest --quiet e2e/packaging

lint: $(VENV)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Two nodes, so that the scenarios can run on it too.
up: $(VENV)
	$(BIN)/python -m e2e up --nodes 2

down: $(VENV)
	$(BIN)/python -m e2e down

crds: $(VENV)
	$(BIN)/llmscaler crd > crds/llmdeployments.yaml
	cp crds/llmdeployments.yaml charts/llmscaler/files/
	$(BIN)/llmscaler crd --markdown > docs/reference.md

$(VENV): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
