PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test check-released lint format

demo: $(INSTALLED)
	$(BIN)/accelerate launch recipes/pretrain.py

test: $(INSTALLED)
	$(BIN)/pytest -q -n 2

check-released: $(INSTALLED)
	$(BIN)/pytest -q -s checks

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/python scripts/write_settings_page.py
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(INSTALLED): setup.cfg
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
