PYTHON ?= python3
EXAMPLE ?= binpack
DIR ?= experiments/$(EXAMPLE)

BIN := .venv/bin
# Bytecode is compiled on first use instead: most of what litellm brings is never imported.
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile -c constraints.txt

# Only what was typed after `make` counts: variables with such common names are often set for other reasons.
typed = $(if $(filter command line,$(origin $(1))),$($(1)))
option = $(if $(call typed,$(1)),$(2) "$$$(1)")
ifeq ($(origin DIR),environment)
DIR := experiments/$(EXAMPLE)
endif
export DIR EXAMPLE

.PHONY: evolve test test-fast test-all lint bench docs

# make evolve [MODEL=...] [EXAMPLE=...] [DIR=...] [GENERATIONS=...] [CANDIDATES=...] [SEED=...]
evolve: .venv/installed
	@case "$$DIR" in "~/"*) DIR="$$HOME/$${DIR#"~/"}";; esac; \
	if [ ! -f "$$DIR/ratchet.yaml" ]; then $(BIN)/ratchet init "$$DIR" --example "$$EXAMPLE" || exit; \
	elif [ ! -e "$$DIR/.git" ]; then $(BIN)/ratchet init "$$DIR" || exit; fi; \
	exec $(BIN)/ratchet -C "$$DIR" evolve $(call option,MODEL,--model) $(call option,SEED,--seed) \
		$(call option,GENERATIONS,--generations) $(call option,CANDIDATES,--candidates)

test: lint
	$(BIN)/pytest -q -n 3 --dist worksteal

test-fast: .venv/installed-dev
	$(BIN)/pytest -q -n logical --maxprocesses 4 --dist worksteal -m "not docker and not long"

test-all: lint
	$(BIN)/pytest -q -n 3 --dist worksteal -m ""

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python docs/generate_reference.py

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.speed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Ratchet needs Python 3.11 or later: make PYTHON=python3.11")'
	@echo "Making the environment in .venv"
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(INSTALL) -e .
	@touch $@

.venv/installed-dev: .venv/installed
	@$(INSTALL) -e '.[dev]'
	@touch $@
