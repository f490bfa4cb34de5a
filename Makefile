PYTHON ?= python3
PYTEST = .venv/bin/python -m pytest -q -n 2 --dist worksteal

# The tests start many interpreters, and each would otherwise compile the package again.
unexport PYTHONDONTWRITEBYTECODE
# Or an old pip installs one dependency without the list of files that the tests of installing read.
export PIP_USE_PEP517 = 1

.PHONY: demo test test-slow test-gpu soak lint bench

demo: .venv-demo/.installed
	.venv-demo/bin/python examples/demo.py

test: .venv/.installed
	$(PYTEST) -m "not slow"

test-slow: .venv/.installed
	$(PYTEST) -m slow

test-gpu: .venv/.installed
	$(PYTEST) -m gpu

soak: .venv/.installed
	.venv/bin/python -m tests.faults.soak

lint: .venv/.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

bench: .venv-bench/.installed
	.venv-bench/bin/python -m benchmarks $(ONLY)

.venv/.installed: EXTRA = test
.venv-demo/.installed: EXTRA = examples
.venv-bench/.installed: EXTRA = bench

%/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet -c constraints.txt torch
	$*/bin/python -m pip install --quiet -c constraints.txt -e ".[$(EXTRA)]"
	touch $@
