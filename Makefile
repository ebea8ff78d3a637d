# make export MODEL=org/model [FORMAT=gguf QUANT=Q8_0 DEVICE=GPU OUT=models PUBLISH=dest]
# make export RECIPE=recipes/smollm2.yaml

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --constraint constraints.txt
LISTS := pyproject.toml constraints.txt $(wildcard requirements/*.txt)

# These reach the shell as variables, never as code, so any text is safe in them.
PASSED := MODEL RECIPE FORMAT QUANT DEVICE OUT PUBLISH
$(foreach name,$(PASSED),$(eval override $(name) := $$(value $(name))))
export $(PASSED) CMAKE_ARGS

.PHONY: help export install install-serve test lint bench
.NOTPARALLEL:

help:
	@echo "make export MODEL=org/model | RECIPE=file   convert, prove and store a model"
	@echo "    also: FORMAT=gguf QUANT=... DEVICE=... OUT=... PUBLISH=..."
	@echo "make install         everything, into $(VENV); CMAKE_ARGS builds llama.cpp for a GPU"
	@echo "make install-serve   only what serving and smoke need, without torch"
	@echo "make test | lint | bench"

export:
	@test -n "$$MODEL$$RECIPE" || { echo "error: give MODEL=org/model or RECIPE=file" >&2; exit 2; }
	@test -z "$$MODEL" || test -z "$$RECIPE" || { echo "error: give MODEL or RECIPE, not both" >&2; exit 2; }
	@$(MAKE) --silent --no-print-directory $(VENV)/.export
	@if { echo "$$FORMAT quant: $$QUANT"; sed 's/#.*//' "$$MODEL$$RECIPE" 2>/dev/null; } \
		| grep -aiqE 'gguf|quant: *.?([it]?q[0-9]|b?f(16|32)|mxfp4)'; \
		then $(MAKE) --silent --no-print-directory llama-cpp; fi
	@PATH="$(abspath $(BIN)):$$PATH" $(BIN)/modelkiln export $${FORMAT:+--format "$$FORMAT"} \
		$${QUANT:+--quant "$$QUANT"} $${DEVICE:+--device "$$DEVICE"} $${OUT:+--out "$$OUT"} \
		$${PUBLISH:+--publish "$$PUBLISH"} -- "$$MODEL$$RECIPE"
	@echo; echo "The modelkiln command is $(BIN)/modelkiln; '. $(BIN)/activate' puts it on your PATH."

install: $(VENV)/.export llama-cpp $(VENV)/.dev

install-serve: $(VENV)/.serve $(if $(filter openvino,$(FORMAT)),,llama-cpp)

test: install
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks.export
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.accuracy

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "error: modelkiln needs Python 3.11 or later; set PYTHON")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.serve: $(LISTS) | $(BIN)/python
	$(PIP) --requirement requirements/serve.txt --requirement requirements/publish.txt
	$(PIP) --no-deps --editable .
	@touch $@

$(VENV)/.export: $(LISTS) | $(BIN)/python
	$(PIP) --editable .
	@touch $@

$(VENV)/.dev: $(LISTS) | $(VENV)/.export
	$(PIP) --editable ".[dev]"
	@touch $@

# pip's cached wheel knows nothing of CMAKE_ARGS, so new arguments force a new build.
.PHONY: llama-cpp
llama-cpp: $(VENV)/.gguf
	@if [ -n "$$CMAKE_ARGS" ] && [ "$$CMAKE_ARGS" != "$$(cat $<)" ]; then \
		$(PIP) --no-deps --no-cache-dir --force-reinstall --requirement requirements/gguf.txt \
		&& printf %s "$$CMAKE_ARGS" > $<; fi

$(VENV)/.gguf: requirements/gguf.txt | $(BIN)/python
	@echo "Installing llama-cpp-python. A first build takes some minutes."
	$(PIP) $${CMAKE_ARGS:+--no-cache-dir} --requirement requirements/gguf.txt
	@printf %s "$$CMAKE_ARGS" > $@
