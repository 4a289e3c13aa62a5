PYTHON ?= python3
BIN := .venv/bin
NATIVE := pyproject.toml setup.py $(wildcard csrc/*.h csrc/*/*)
# TORCH=torch==2.16.0 pins the version. Triton comes with CUDA builds of torch.
TORCH ?= torch>=2.11,<2.17

.PHONY: demo test test-all lint reference bench bench-all quality gpu-check

demo: .venv/.built
	$(BIN)/python examples/demo.py samples.png

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(PYTEST)

test-all: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal $(PYTEST)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

reference: .venv/.dev
	$(BIN)/python docs/build_reference.py

bench: .venv/.bench
	mkdir -p build
	$(BIN)/pytest bench/bench_sampling.py --benchmark-json build/bench.json

bench-all: .venv/.bench
	mkdir -p build
	$(BIN)/pytest bench --workloads all --benchmark-json build/bench.json

quality: .venv/.dev
	$(BIN)/python -m bench.quality $(DATA)

# Installs nothing, so that it works offline with the torch that the machine has.
gpu-check:
	$(PYTHON) -m bench.gpu_check

.venv/.created:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install "$(TORCH)"
	touch $@

.venv/.built: $(NATIVE) | .venv/.created
	$(BIN)/pip install -e .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: $(NATIVE) | .venv/.created
	$(BIN)/pip install -e ".[$*]"
	touch $@ .venv/.built
