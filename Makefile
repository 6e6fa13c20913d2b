# constriction, dm-tree and array-record have no builds for Python 3.15.
PYTHON ?= python3.14
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test quick lint docs install

demo: install
	$(BIN)/htcl run
	$(BIN)/casper run

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile

quick: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile -m "not slow"

docs: install
	$(BIN)/mkdocs build --strict --site-dir build/site

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(VENV)/installed

$(VENV)/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r requirements.txt -e .
	touch $@
