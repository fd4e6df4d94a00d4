PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
DEMO := build/demo

.PHONY: demo gpu lint quick test

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	mkdir -p $(DEMO)
	$(BIN)/sbnconv audit sample_models/shapes_faulty.pt; test $$? -eq 1
	$(BIN)/sbnconv audit sample_models/shapes_pruned.pt --data sample_models/shapes.py:loader
	$(BIN)/sbnconv recalibrate sample_models/shapes_pruned.pt --data sample_models/shapes.py:loader -o $(DEMO)/shapes.pt --force
	$(BIN)/sbnconv convert $(DEMO)/shapes.pt -o $(DEMO)/shapes.sync.pt --force
	$(BIN)/sbnconv export --onnx $(DEMO)/shapes.sync.pt --input 1x3x32x32 -o $(DEMO)/shapes.onnx --force

# It installs nothing, so that it works offline: it takes .venv if there is one, and else $(PYTHON) as it is.
gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu $(GPU)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow and not cuda"

test: lint
	$(BIN)/pytest -n 2 --dist loadfile
