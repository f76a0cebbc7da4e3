PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PEERS := .venv/peers

.PHONY: demo test check-released bench bench-gpu lint format

demo: $(INSTALLED)
	$(BIN)/accelerate launch recipes/pretrain.py

test: $(INSTALLED)
	$(BIN)/pytest -q -n 2

check-released: $(INSTALLED)
	$(BIN)/pytest -q -s checks/test_released_weights.py

bench: $(PEERS)/.installed
	$(BIN)/python -m benchmarks.speed $(PEERS)/bin/python

bench-gpu: $(INSTALLED)
	$(BIN)/pytest -q checks/test_gpu.py
	$(BIN)/python -m benchmarks.gpu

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

# The peers get an environment of their own, which sees ours, so that all run on the same torch.
SITE_PACKAGES := -c "import site; print(site.getsitepackages()[0])"
$(PEERS)/.installed: $(INSTALLED) benchmarks/speed/peers.txt
	$(BIN)/python -m venv $(PEERS)
	$(BIN)/python $(SITE_PACKAGES) > "$$($(PEERS)/bin/python $(SITE_PACKAGES))/hf_jepa.pth"
	$(PEERS)/bin/pip install --quiet --requirement benchmarks/speed/peers.txt
	touch $@
