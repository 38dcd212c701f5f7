# Each target makes the virtual environment if it is missing; scripts/venv.sh picks Python and torch.
VENV ?= .venv
# Ray and the tests start programs by name, so the environment goes on PATH.
IN_VENV = . $(VENV)/bin/activate &&
# A worker for each core. ARGS='-n 0' runs the tests in one process.
PYTEST = pytest -p tests.support.parallel -n auto --dist loadgroup --no-loadscope-reorder

.PHONY: help install demo check test lint style

help:
	@echo "make install   install maskllm into $(VENV)"
	@echo "make demo      make a small model 2:4 sparse on a toy task, into runs/toy"
	@echo "make check     before a commit: check style, and run the quick tests"
	@echo "make test      run all the tests (ARGS='-k report' goes to pytest)"
	@echo "make lint      check style and types"

install: $(VENV)/.installed

demo: $(VENV)/.installed runs/toy-task
	$(IN_VENV) maskllm run --config recipes/toy.yaml --out runs/toy
	@echo
	@echo "The demo tuned a small model to route support requests, made it 2:4 sparse, and compared both"
	@echo "on requests that the run never saw. Open runs/toy/report.html."
	@echo "The task is a toy. A real one needs a GPU and your own log: see docs/getting-started.md."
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

runs/toy-task: | $(VENV)/.installed
	DS_ACCELERATOR=cpu $(VENV)/bin/python scripts/demo_task.py $@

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
