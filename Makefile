# make export MODEL=org/model [FORMAT=gguf QUANT=Q8_0 DEVICE=GPU OUT=models PUBLISH=dest]
# make export RECIPE=recipes/smollm2.yaml

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --constraint constraints.txt
STEP := sh .ci/step $(VENV)/install.log
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
LISTS := pyproject.toml constraints.txt $(wildcard requirements/*.txt)

# These reach the shell as variables, never as code, so any text is safe in them.
PASSED := MODEL RECIPE FORMAT QUANT DEVICE OUT PUBLISH
$(foreach name,$(PASSED),$(eval override $(name) := $$(value $(name))))
export $(PASSED) CMAKE_ARGS

.PHONY: help export install install-serve test test-all lint schema bench
.NOTPARALLEL:

help:
	@echo "make export MODEL=org/model | RECIPE=file   convert, prove and store a model"
	@echo "    also: FORMAT=gguf QUANT=... DEVICE=... OUT=... PUBLISH=..."
	@echo "    QUANT=ladder makes the usual sizes of the format"
	@echo "make install         everything, into $(VENV); CMAKE_ARGS builds llama.cpp for a GPU"
	@echo "make install-serve   only what serving and smoke need, without torch"
	@echo "make test | test-all | lint | bench"

export:
	@test -n "$$MODEL$$RECIPE" || { echo "error: give MODEL=org/model or RECIPE=file" >&2; exit 2; }
	@test -z "$$MODEL" || test -z "$$RECIPE" || { echo "error: give MODEL or RECIPE, not both" >&2; exit 2; }
	@$(MAKE) --silent --no-print-directory $(VENV)/.export
	@if { echo "$$FORMAT quant: $$QUANT"; sed 's/#.*//' "$$MODEL$$RECIPE" 2>/dev/null; } \
		| grep -aiqE 'gguf|quant:( *.?|[[:alnum:]_, ]*, *)([it]?q[0-9]|b?f(16|32)|mxfp4)'; \
		then $(MAKE) --silent --no-print-directory llama-cpp; fi
	@PATH="$(abspath $(BIN)):$$PATH" $(BIN)/modelkiln export $${FORMAT:+--format "$$FORMAT"} \
		$${QUANT:+--quant "$$QUANT"} $${DEVICE:+--device "$$DEVICE"} $${OUT:+--out "$$OUT"} \
		$${PUBLISH:+--publish "$$PUBLISH"} -- "$$MODEL$$RECIPE"
	@echo; echo "The modelkiln command is $(BIN)/modelkiln; '. $(BIN)/activate' puts it on your PATH."

install: $(VENV)/.export llama-cpp $(VENV)/.dev

install-serve: $(VENV)/.serve $(if $(filter openvino,$(FORMAT)),,llama-cpp)

test: install
	$(PYTEST) -m "not slow"

test-all: install
	$(PYTEST)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

schema: install
	$(BIN)/python -c "from modelkiln.recipe.loading import recipe_schema as s; print(s(), end='')" > recipes/schema.json

bench: install
	$(BIN)/python -m benchmarks.export
	$(BIN)/python -m benchmarks.export.depth
	$(BIN)/python -m benchmarks.export.ladder
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m benchmarks.accuracy.step_times
	$(BIN)/python -m benchmarks.defaults
	$(BIN)/python -m benchmarks.false_alarms
	$(BIN)/python -m benchmarks.serving.speculation
	$(BIN)/python -m benchmarks.families
	$(BIN)/python -m benchmarks.families.settings

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "error: modelkiln needs Python 3.11 or later; set PYTHON")'
	@mkdir -p $(VENV)
	@$(STEP) "Making $(VENV) (seconds)" $(PYTHON) -m venv $(VENV)

$(VENV)/.serve: $(LISTS) | $(BIN)/python
	@$(STEP) "Installing the server's packages (under a minute)" \
		$(PIP) --requirement requirements/serve.txt --requirement requirements/publish.txt
	@$(STEP) "Installing modelkiln (seconds)" $(PIP) --no-deps --editable .
	@touch $@

$(VENV)/.export: $(LISTS) | $(BIN)/python
	@$(STEP) "Installing modelkiln, torch and the converters (2 to 5 minutes)" $(PIP) --editable .
	@touch $@

$(VENV)/.dev: $(LISTS) | $(VENV)/.export
	@$(STEP) "Installing the test and lint tools (about a minute)" $(PIP) --editable ".[dev]"
	@touch $@

.PHONY: llama-cpp
llama-cpp: | $(BIN)/python
	@sh .ci/install-llama-cpp "$(VENV)"
