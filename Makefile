PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: run test test-oldest gpu test-pretend-gpu lint install released share

# DVC refuses a dvc.lock that git ignores. So between runs, one that is not committed is kept in results/.
run: install
	[ -e dvc.lock ] || [ ! -e results/dvc.lock ] || mv results/dvc.lock .
	dvc repro
	dvc metrics show
	[ -n "$$(git ls-files dvc.lock)" ] || mv dvc.lock results/

# Give the cache to DVC under a second name. Shards never change, so hard links do, and they take no space.
share:
	rm -rf cache/shared
	mkdir cache/shared
	cp cache/format.json cache/shared
	cp -RlP cache/shards cache/datasets cache/shared
	dvc add cache/shared

test: install
	pytest -n auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder

# Every dependency at its lower bound, in an environment of its own.
test-oldest:
	$(PYTHON) -m venv $(VENV)-oldest
	$(VENV)-oldest/bin/python -m pip install --quiet uv
	$(VENV)-oldest/bin/uv pip install --quiet --python $(VENV)-oldest --resolution lowest-direct --editable '.[dvc,serve,dev]'
	touch $(VENV)-oldest/installed
	$(MAKE) test VENV=$(VENV)-oldest

# It installs nothing, so it needs no network. Without .venv it takes the Python on the path.
gpu:
	python3 -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch sees no GPU.")'
	python3 -m pytest -q -n 4 tests/workflows/test_gpu.py
	PYTHONPATH=$(CURDIR):$$PYTHONPATH python3 benchmarks/gpu.py

# The same tests on a pretend GPU, which computes on the CPU and refuses what CUDA refuses.
PRETEND_GPU ?= ../shared/pretend_gpu.py
test-pretend-gpu: install
	@if [ -f $(PRETEND_GPU) ] && python3 -c 'import sys, torch; sys.exit(not torch.version.cuda)'; then \
		PYTHONPATH=$(dir $(PRETEND_GPU)) pytest -q -p pretend_gpu -p no:cacheprovider tests/workflows/test_gpu.py; \
	else echo "Skipped: the pretend GPU needs $(PRETEND_GPU) and a CUDA build of torch."; fi

lint: install
	ruff check .
	ruff format --check .
	mypy
	lint-imports

# After a change to pipeline/methods/ that is to be released. Until then, its runs count as those of edited code.
released: install
	python -c 'from pipeline.methods.registry import *; write_json(RELEASED, file_digests())'

install: $(VENV)/installed

# torch and torchvision are resolved in one go, since a mismatched pair does not import.
$(VENV)/installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable '.[dvc,serve,dev]'
	touch $@
