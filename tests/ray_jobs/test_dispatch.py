import json
import subprocess
import sys

from maskllm.masks import load_mask
from support.ray import loopback_cluster


def test_prune_runs_as_a_task_with_the_users_relative_paths(tmp_path, tiny_llama):
    (tmp_path / "dense").symlink_to(tiny_llama)
    (tmp_path / "keep.txt").write_text("down_proj\n")
    flags = [
        "--model",
        "dense",
        "--method",
        "magnitude",
        "--keep-dense",
        "keep.txt",
        "--out",
        "out",
        "--json",
    ]
    with loopback_cluster(head_cpus=1, worker_cpus=(), jobs=False) as cluster:
        command = [sys.executable, "-m", "ray_jobs", "prune", *flags, "--address", cluster.address]
        done = subprocess.run(command, env=cluster.env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["layers"] == len(load_mask(tmp_path / "out").names) == 12
