# Each target makes the virtual environment if it is missing; scripts/venv.sh picks Python and torch.
VENV ?= .venv
# Ray and the tests start programs by name, so the environment goes on PATH.
IN_VENV = . $(VENV)/bin/activate &&
# A worker for each core. ARGS='-n 0' runs the tests in one process.
PYTEST = pytest -p tests.support.parallel -n auto --dist loadgroup --no-loadscope-reorder

.PHONY: help install demo check test lint style

help:
	@echo "make install   install maskllm into $(VENV)"
	@echo "make demo      learn a 2:4 mask for a small model, into runs/demo"
	@echo "make check     before a commit: check style, and run the quick tests"
	@echo "make test      run all the tests (ARGS='-k report' goes to pytest)"
	@echo "make lint      check style and types"

install: $(VENV)/.installed

demo: $(VENV)/.installed runs/demo.txt
	$(IN_VENV) maskllm run --config recipes/demo.yaml --data runs/demo.txt --out runs/demo
	@echo
	@echo "The demo went from text to a 2:4 model, and compared the learned mask with the one-shot mask"
	@echo "that it started from, on held-out text. Open runs/demo/report.html."
	@echo "Its model is not fit for use: so short a run fits only its own text (Python's language reference)."
	@echo "A real run needs a GPU and millions of tokens of varied text: see docs/getting-started.md."
	@echo "To use the maskllm command in this shell: . $(VENV)/bin/activate"

check: style
	$(IN_VENV) $(PYTEST) -m "not slow" $(ARGS)

test: $(VENV)/.installed-dev
	$(IN_VENV) $(PYTEST) $(ARGS)

lint: style
	$(IN_VENV) mypy

style: $(VENV)/.installed-dev
	$(IN_VENV) ruff check .
	$(IN_VENV) ruff format --check .

runs/demo.txt: | $(VENV)/.installed
	$(VENV)/bin/python scripts/demo_text.py $@

$(VENV)/.installed: pyproject.toml
	bash scripts/venv.sh $(VENV)
	@echo "Installing maskllm and its dependencies; the first time takes a few minutes."
	$(VENV)/bin/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml
	bash scripts/venv.sh $(VENV)
	@echo "Installing maskllm and its test tools; the first time takes a few minutes."
	$(VENV)/bin/python -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.installed
