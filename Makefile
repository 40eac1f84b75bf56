PYTHON ?= $(shell command -v python3.11 || command -v python3)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
WORKERS ?= auto

.PHONY: bench demo setup test lint safety-coverage pins

# A short closed-loop comparison on the built-in hall.
demo: $(INSTALLED)
	$(BIN)/coldaisle simulate --hours 2

setup: $(INSTALLED)

test: $(INSTALLED)
	$(BIN)/pytest -n $(WORKERS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every branch of safety/ must be reached by its own tests.
safety-coverage: $(INSTALLED)
	$(BIN)/pytest tests/safety -n $(WORKERS) --cov=safety --cov-branch --cov-fail-under=100 \
		--cov-report=term-missing:skip-covered

# The scoreboard in docs/results.md. It takes about an hour on 2 cores, and resumes if stopped.
bench: $(INSTALLED)
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.scoreboard $(BENCH)

# Pins whatever is installed now.
pins:
	$(BIN)/pip freeze --exclude-editable > constraints.txt

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	touch $@
