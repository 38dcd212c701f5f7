"""A head with no CPUs, worker nodes that come and go, and an object store."""

import json
import os
import shlex
import shutil
import signal
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from maskllm.io.storage import Location
from maskllm.masks import load_mask
from maskllm.retrieval.embedding import BLOCK
from support.cli import run_json
from support.data import contents
from support.models import save_tiny_embedder
from support.ray import ROOT, kill_tree, loopback_cluster, started_by
from support.runs import STEPS, TINY, losses, maskllm, one_thread, started


@pytest.fixture(scope="module")
def cluster(s3, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        with loopback_cluster(head_cpus=0, worker_cpus=()) as cluster:
            cluster.add_node(cpus=1, gpus=1)
            cluster.add_node(cpus=1)
            yield cluster


@pytest.fixture
def flags(trained_llama, text_file):
    return ["--model", str(trained_llama), "--data", str(text_file), *TINY]


@pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs /proc")
def test_a_folder_that_the_nodes_do_not_share_is_refused(cluster, flags, tmp_path):
    out = "/proc/self/cwd/out"  # one path, and another folder for each process
    with maskllm("run", *flags, "--out", out, env=cluster.env, cwd=tmp_path) as run:
        assert "needs shared storage" in run.wait(2).stderr and "[1/4]" not in run.stderr
    assert not list(tmp_path.iterdir())


DRIVER = """
import functools, logging, os, sys
import ray
from maskllm.config.cluster import ClusterOptions
from maskllm.errors import UserError
from ray_jobs.cluster import connection, resources, tasks

def work(marker):
    if not os.path.exists(marker):
        open(marker, "w").close()
        os._exit(1)
    logging.getLogger("maskllm").warning("a record")
    print("a bar", file=sys.stderr)
    return ray.get_gpu_ids()

say = functools.partial(print, file=sys.stdout)
sys.stdout = sys.stderr  # as in the command line: Ray prints a worker's death to stdout

def refuse():
    raise UserError("Just this.")

with connection.connect(ClusterOptions()):
    say(len(tasks.run(work, sys.argv[1])), "GPU")
    say(len(set(resources.place(resources.Request(4, 0.5, False, together=2), 0))), "nodes")
    for call in (
        lambda: tasks.run(refuse, gpu=False),
        lambda: resources.place(resources.Request(1, 2, False), 0),
        lambda: resources.place(resources.Request(2, 1, False, together=2), 0),
    ):
        try:
            call()
        except UserError as error:
            say(error)
"""


def test_tasks_get_a_gpu_and_survive_a_death_and_groups_share_a_node(cluster, tmp_path):
    with started([sys.executable, "-c", DRIVER, tmp_path / "died"], env=cluster.env) as run:
        gpu, nodes, refusal, wide_worker, wide_group = run.wait().stdout.splitlines()
        assert all(text in run.stderr for text in ("The task died", "a record", "a bar")), run.stderr
    assert (gpu, nodes, refusal) == ("1 GPU", "2 nodes", "Just this.")
    assert wide_worker.startswith("Asked for 1 worker with 2 CPUs") and "1 node with 1 CPU" in wide_worker
    assert "in groups of 2 on one node" in wide_group


SHARING = """
import os, pathlib, sys, time
import ray
from maskllm.config.cluster import ClusterOptions
from ray_jobs import pool
from ray_jobs.cluster import connection, resources

folder = pathlib.Path(sys.argv[1])

def work(item):
    (folder / str(os.getpid())).touch()
    deadline = time.monotonic() + 120
    while len(os.listdir(folder)) < 3 and time.monotonic() < deadline:  # until all are at work
        time.sleep(0.1)
    return item, len(os.listdir(folder)), len(ray.get_gpu_ids())

with connection.connect(ClusterOptions()):
    print(list(pool.in_order(lambda: work, range(4), resources.Request(8, 1, True), 0, sharing=3)))
"""


def test_several_actors_work_on_one_gpu_at_once(cluster, tmp_path):
    with started([sys.executable, "-c", SHARING, tmp_path], env=cluster.env) as run:
        assert run.wait().stdout.splitlines()[-1] == str([(item, 3, 1) for item in range(4)])


def test_prune_runs_as_a_task_with_the_users_relative_paths(cluster, tmp_path, tiny_llama):
    (tmp_path / "dense").symlink_to(tiny_llama)
    (tmp_path / "keep.txt").write_text("down_proj\n")
    flags = ["--model", "dense", "--method", "magnitude", "--keep-dense", "keep.txt", "--device", "cpu"]
    env = {name: value for name, value in cluster.env.items() if name != "RAY_ADDRESS"}
    with maskllm(
        "prune", *flags, "--out", "out", "--address", cluster.address, "--json", env=env, cwd=tmp_path
    ) as run:
        assert json.loads(run.wait().stdout)["layers"] == len(load_mask(tmp_path / "out").names) == 12


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no NVIDIA driver")
def test_doctor_tries_every_node_and_names_each_fault(cluster, tmp_path):
    flags = ["--address", cluster.address, "--out", "/proc/self/cwd/out", "--json"]
    with maskllm("doctor", *flags, env=cluster.env, cwd=tmp_path) as run:
        found = json.loads(run.wait(1).stdout)
    assert sorted(node["gpus"] for node in found["nodes"]) == [0, 1]
    assert all(node["versions"]["torch"] == torch.__version__ for node in found["nodes"])
    assert found["all_reduce_bytes_per_second"]["gloo"] > 0
    driver, *storage = found["missing"]
    assert "has no NVIDIA driver" in driver and ["needs shared storage" in x for x in storage] == [True] * 2
    assert not list(tmp_path.iterdir())


def test_two_nodes_generate_the_text_that_one_process_does(cluster, tiny_llama, tmp_path):
    flags = ["generate", "--model", tiny_llama, "--max-tokens", 900, "--seq-len", 16, "--device", "cpu"]
    with maskllm(*flags, "--out", tmp_path / "ray", env=cluster.env) as job, one_thread():
        run_json(*flags, "--out", tmp_path / "here")
        job.wait()
    assert contents(tmp_path / "ray") == contents(tmp_path / "here")


def readme_line():
    lines = (ROOT / "README.md").read_text().replace("\\\n", " ").splitlines()
    return shlex.split(next(line for line in lines if line.startswith("ray job submit")), comments=True)


def test_the_readme_job_outlives_two_nodes_and_leaves_a_model_in_s3(cluster, flags, trained_llama, tmp_path):
    line = readme_line()
    out = Location(line[line.index("--out") + 1])
    for name in (
        "maskllm",
        "ray_jobs",
        "recipes",
        "serve",
    ):  # the checkout, less what a developer keeps in it
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=shutil.ignore_patterns("*.pyc"))
    small = [
        *flags,
        "--workers",
        "2",
        "--cpus-per-worker",
        "1",
        "--checkpoint-every",
        "5",
        "--update-weights",
    ]

    def saved_step():
        steps = [step for step in (out / "checkpoints").children() if len(step.children()) == 2]
        return max((int(step.name[5:]) for step in steps), default=0)

    with started([*line, *small, "--json"], env=cluster.env, cwd=tmp_path) as job:
        job.until(saved_step, "the first checkpoint")
        cluster.nodes[-1].send_signal(signal.SIGTERM)  # a pre-emption, with notice
        job.until(lambda: "A node has left" in job.stdout, "the checkpoint on notice")
        left_at = saved_step()
        replacement = cluster.add_node(cpus=1)
        job.until(lambda: saved_step() > left_at, "progress on the new node")
        kill_tree(replacement.pid)  # and one with none
        cluster.add_node(cpus=1)
        log = job.wait().stdout

    assert f"Resuming at step {left_at} " in log and log.count("Resuming at step") == 2, log
    assert [step for step, _ in losses((out / "metrics.jsonl").read_bytes())] == list(range(1, STEPS + 1))
    assert saved_step() == STEPS and (out / "tensorboard").children()
    assert {child.name for child in out.children()} == {
        *("checkpoints", "config.yaml", "mask.safetensors", "metrics.jsonl", "model", "prior.safetensors"),
        *("report.html", "report.json", "run.json", "tensorboard", "tokens"),
        *("examples.private.html", "examples.private.json", "prior-weights.safetensors"),
    }
    result = json.loads(next(line for line in log.splitlines() if line.startswith('{"perplexity"')))
    assert result["weights_changed"] and result["perplexity"]["learned"] < result["perplexity"]["prior"]
    dense = AutoModelForCausalLM.from_pretrained(trained_llama).state_dict()
    sparse, mask = (
        AutoModelForCausalLM.from_pretrained((out / "model").fetch()).state_dict(),
        load_mask(str(out)),
    )
    for name in mask.names:
        assert torch.equal(sparse[name] != 0, mask[name]) and (mask[name].view(-1, 4).sum(1) == 2).all()
        assert not torch.equal(sparse[name], dense[name] * mask[name])


def test_three_workers_index_the_bytes_that_one_process_does(cluster, tiny_llama, text_file, tmp_path):
    pytest.importorskip("faiss")
    flags = ["index", "--model", tiny_llama, "--data", text_file, "--chunk-tokens", 12, "--device", "cpu"]
    flags += ["--embedder", save_tiny_embedder(tmp_path / "embedder"), "--index-type", "IVF8_HNSW4,PQ4x4"]
    cluster.add_node(cpus=1)  # the third
    with maskllm(*flags, "--workers", 3, "--out", tmp_path / "ray", env=cluster.env) as job:
        job.until(lambda: len(started_by(os.getpid(), "ray::MapWorker")) == 3, "three workers")
        assert run_json(*flags, "--out", tmp_path / "here")["chunks"] > 3 * BLOCK
        job.wait()
    assert (tmp_path / "ray/index.faiss").read_bytes() == (tmp_path / "here/index.faiss").read_bytes()


UNTIL_ASKED_TO_STOP = """
import pathlib, time
from maskllm.config.cluster import JobOptions
from ray_jobs.cluster import connection, resources
from ray_jobs.train.supervisor import supervise

folder = pathlib.Path.cwd()

def work(relay):
    (folder / "started").touch()
    while not relay.should_stop():
        time.sleep(0.1)
    (folder / "asked").touch()

with connection.connect(JobOptions()):
    supervise(work, resources.Request(1, 1, gpu=False), JobOptions(), print)
"""


def test_evicting_the_head_asks_the_workers_for_a_checkpoint(cluster, tmp_path):
    """This ends the cluster."""
    with started([sys.executable, "-c", UNTIL_ASKED_TO_STOP], env=cluster.env, cwd=tmp_path) as run:
        run.until((tmp_path / "started").exists, "the worker")
        assert not (tmp_path / "asked").exists()
        cluster.nodes[0].send_signal(signal.SIGTERM)
        run.until((tmp_path / "asked").exists, "the request to stop")
        assert "A node is leaving: writing a checkpoint" in run.stderr
