PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: run test test-oldest lint install benchmarks

# DVC refuses a dvc.lock that git ignores. So between runs, one that is not committed is kept in results/.
run: install
	[ -e dvc.lock ] || [ ! -e results/dvc.lock ] || mv results/dvc.lock .
	dvc repro
	dvc metrics show
	[ -n "$$(git ls-files dvc.lock)" ] || mv dvc.lock results/

test: install
	pytest -n auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder

# Every dependency at its lower bound, in an environment of its own.
test-oldest:
	$(PYTHON) -m venv $(VENV)-oldest
	$(VENV)-oldest/bin/python -m pip install --quiet uv
	$(VENV)-oldest/bin/uv pip install --quiet --python $(VENV)-oldest --resolution lowest-direct --editable '.[dvc,serve,dev]'
	touch $(VENV)-oldest/installed
	$(MAKE) test VENV=$(VENV)-oldest

lint: install
	ruff check .
	ruff format --check .
	mypy
	lint-imports

benchmarks: install
	benchmarks/all.sh

install: $(VENV)/installed

# torch and torchvision are resolved in one go, since a mismatched pair does not import.
$(VENV)/installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable '.[dvc,serve,dev]'
	touch $@
