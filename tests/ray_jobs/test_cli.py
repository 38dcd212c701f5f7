import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from maskllm.config.file import RECIPES
from ray_jobs.cli import parse
from ray_jobs.commands import COMMANDS
from support.cli import run_cli

ROOT = Path(__file__).parents[2]


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "ray_jobs", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "maskllm.config" in imported
    assert not imported & {"torch", "ray", "transformers", "numpy", "pydantic"}
    assert "example:\n  maskllm run --model" in done.stdout


@pytest.mark.parametrize("name", COMMANDS)
def test_every_example_parses(name):
    assert parse([name, *shlex.split(COMMANDS[name].example)])[0] == name


@pytest.mark.parametrize("recipe", sorted(path.stem for path in RECIPES.glob("*.yaml")))
def test_every_shipped_recipe_parses_by_its_name(recipe):
    assert parse(["run", "--config", recipe, "--data", "text", "--out", "out"])[1].model


def test_a_flag_beats_the_file(tmp_path):
    (tmp_path / "run.yaml").write_text("model: m\ndata: [a, b]\nout: o\nsteps: 7\nseed: 1\nport: 1234")
    _, config, _ = parse(["run", "--config", str(tmp_path / "run.yaml"), "--steps", "9", "--data", "c"])
    assert (config.steps, config.seed, config.data) == (9, 1, ("c",))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --model m --data d --out o --step 5", "does not take --step. Did you mean --steps?"),
        ("run --model m --data d", "needs --out"),
        ("run --model m --data d --out o --steps many", "--steps must be a whole number"),
        ("run --config missing.yaml", "Cannot read the config missing.yaml"),
        ("learn --model m --data d --out o --temperature 4 0", "--temperature must be above 0"),
        ("lern", "invalid choice"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message):
    code, out, err = run_cli(*arguments.split())
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_the_reference_page_is_current():
    script = ROOT / "scripts" / "reference.py"
    expected = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    assert (ROOT / "docs" / "configuration.md").read_text() == expected, (
        f"run {script} > docs/configuration.md"
    )


@pytest.mark.slow
def test_the_library_imports_without_ray_deepspeed_or_vllm():
    code = """
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys(["ray", "deepspeed", "vllm", "fastapi", "datasets", "ray_jobs", "serve"]))
import maskllm
for module in pkgutil.walk_packages(maskllm.__path__, "maskllm."):
    # Only vLLM imports these.
    if not module.name.startswith(("maskllm.packed.vllm_plugin", "maskllm.inference.vllm_cpu_worker")):
        importlib.import_module(module.name)
"""
    pytest.importorskip("triton")
    subprocess.run([sys.executable, "-c", code], check=True)


def test_run_can_start_its_workers_before_it_imports_the_libraries():
    code = "import sys, ray_jobs.commands.run; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
