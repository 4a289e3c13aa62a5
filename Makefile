PYTHON ?= python3
BIN := .venv/bin
NATIVE := pyproject.toml setup.py $(wildcard csrc/*.h csrc/*/*)
# TORCH=torch==2.13.0 pins the version. Triton comes with CUDA builds of torch.
TORCH ?= torch>=2.11,<2.15

.PHONY: demo test lint bench bench-all quality gpu-check

demo: .venv/.built
	$(BIN)/python examples/demo.py samples.png

test: .venv/.built .venv/.test
	$(BIN)/pytest -n 2 --dist worksteal $(PYTEST)

lint: .venv/.built .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.built .venv/.bench
	$(BIN)/pytest bench/bench_sampling.py --results build/bench.json

bench-all: .venv/.built .venv/.bench
	$(BIN)/pytest bench --workloads all --results build/bench.json

quality: .venv/.built .venv/.test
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

# An extra's requirements, without building the package again.
.venv/.test .venv/.lint .venv/.bench: .venv/.%: pyproject.toml | .venv/.built
	$(BIN)/pip install "ncsn_fast[$*]"
	touch $@
