PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PEERS := .venv/peers
LOWEST := .venv/lowest
OLD := .venv/transformers4

.PHONY: demo test check-learning check-released check-package check-lowest check-transformers4 bench bench-gpu lint format

demo: $(INSTALLED)
	$(BIN)/accelerate launch recipes/pretrain.py

test: $(INSTALLED)
	$(BIN)/pytest -q -n 2

check-learning: $(INSTALLED)
	$(BIN)/pytest -q -s checks/test_learning.py

check-package: $(INSTALLED)
	$(BIN)/pytest -q checks/test_package.py

check-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest -q -n 2

check-transformers4: $(OLD)/.installed
	OLD_PYTHON=$(abspath $(OLD))/bin/python $(BIN)/pytest -q checks/test_transformers4.py

check-released: $(INSTALLED)
	$(BIN)/pytest -q -s checks/test_released_weights.py

bench: $(PEERS)/.installed
	$(BIN)/python -m benchmarks.speed $(PEERS)/bin/python

bench-gpu: $(INSTALLED)
	$(BIN)/pytest -q checks/test_gpu.py
	$(BIN)/python -m benchmarks.gpu_runs
	$(BIN)/python -m benchmarks.gpu

lint: $(INSTALLED)
	$(BIN)/ruff check --no-cache .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/python scripts/write_settings_page.py
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(INSTALLED): setup.cfg
	@echo "Setting up .venv. The first time, torch makes that take a few minutes."
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

$(LOWEST)/.installed: $(INSTALLED)
	$(BIN)/python -m venv $(LOWEST)
	$(BIN)/python scripts/lowest_versions.py > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/constraints.txt --editable ".[dev]"
	touch $@

# These two see our environment behind their own packages, so that all run on the same torch.
SITE_PACKAGES := -c "import site; print(site.getsitepackages()[0])"
define over-ours
	$(BIN)/python -m venv $(@D)
	$(BIN)/python $(SITE_PACKAGES) > "$$($(@D)/bin/python $(SITE_PACKAGES))/hf_jepa.pth"
	$(@D)/bin/pip install --quiet --no-warn-conflicts $(1)
	touch $@
endef

$(PEERS)/.installed: $(INSTALLED) benchmarks/speed/peers.txt
	$(call over-ours,--requirement benchmarks/speed/peers.txt)

$(OLD)/.installed: $(INSTALLED)
	$(call over-ours,"transformers==4.57.*" "kernels<0.10")
