import importlib.util
import json
import sys
from importlib import metadata

import torch

from support.cli import run_cli, run_json


def test_it_reports_what_is_here():
    found = run_json("doctor")
    assert metadata.version("torch") == found["versions"]["torch"]
    assert len(found["gpus"]) == torch.cuda.device_count()
    assert found["engine"] == ("vllm" if importlib.util.find_spec("vllm") else "transformers")
    assert found["missing"] == []
    assert found["kernels"]["inference"] in run_cli("doctor")[1]


def test_it_names_a_missing_package_and_a_wrong_version(tmp_path, monkeypatch):
    record = tmp_path / "maskllm-1.0.dist-info"
    record.mkdir()
    needs = ["absent-package>=2", "torch<1", "numpy", "absent-tool; extra == 'dev'"]
    lines = [
        "Metadata-Version: 2.1",
        "Name: maskllm",
        "Version: 1.0",
        *(f"Requires-Dist: {n}" for n in needs),
    ]
    (record / "METADATA").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)
    code, out, _ = run_cli("doctor", "--json")
    assert code == 1
    assert json.loads(out)["missing"] == [
        "absent-package is not installed. Run `pip install 'absent-package>=2'`.",
        f"torch is version {metadata.version('torch')}. Run `pip install 'torch<1'`.",
    ]


def test_it_survives_a_torch_that_does_not_load(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    code, out, _ = run_cli("doctor")
    assert code == 1
    assert "Missing: torch or the kernels do not load" in out
