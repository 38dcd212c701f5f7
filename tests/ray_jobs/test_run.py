"""`maskllm run` on its private Ray: undisturbed, and through every fault that one machine can have."""

import ipaddress
import json
import shlex
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from maskllm import load_mask, prune
from maskllm import run as run_here
from ray_jobs.cli import parse
from support.cli import run_cli, run_json
from support.models import save_tiny_model, tiny_tokenizer
from support.ray import wait_until
from support.runs import STEPS, TINY, losses, maskllm

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def flags(trained_llama, text_file):
    return ["--model", trained_llama, "--data", text_file, *TINY, "--workers", "2", "--checkpoint-every", "2"]


def checkpoints(out):
    """The number of whole files in each checkpoint, by its step."""
    while True:
        with suppress(FileNotFoundError):  # an old one is being deleted
            steps = out.glob("checkpoints/step-*")
            return {int(step.name[5:]): len(list(step.glob("rank-*"))) for step in steps}


def saved_step(out):
    return max((step for step, files in checkpoints(out).items() if files == 2), default=0)


def addresses(processes):
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found |= {end.ip for c in process.net_connections("inet") for end in (c.laddr, c.raddr) if end}
    return found


@pytest.fixture(scope="module")
def undisturbed(flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed") / "run"
    with maskllm("run", *flags, "--out", "run", cwd=out.parent) as run:
        run.until(lambda: saved_step(out), "the first checkpoint")
        run.until((out / "metrics.jsonl").exists, "the first event")
        heard_at = saved_step(out)
        seen = addresses([psutil.Process(run.process.pid), *run.descendants()])
        run.wait()
        return SimpleNamespace(
            out=out, stdout=run.stdout, stderr=run.stderr, addresses=seen, heard_at=heard_at
        )


def test_the_model_is_sparse_and_its_kept_weights_are_the_originals(undisturbed, trained_llama):
    dense = AutoModelForCausalLM.from_pretrained(trained_llama).state_dict()
    sparse = AutoModelForCausalLM.from_pretrained(undisturbed.out / "model").state_dict()
    mask = load_mask(undisturbed.out)
    assert len(mask.names) == 14
    for name, weight in dense.items():
        assert torch.equal(sparse[name], weight * mask[name] if name in mask else weight)
        assert name not in mask or (mask[name].view(-1, 4).sum(1) == 2).all()


def test_it_ends_with_the_table_and_the_next_command(undisturbed):
    scores = json.loads((undisturbed.out / "report.json").read_text())["perplexity"]
    assert scores["learned"] < scores["prior"]
    rows = undisturbed.stdout.partition("\n\n")[0].splitlines()[2:]
    assert [row.split("|")[2].strip() for row in rows] == [
        f"{scores[key]:,.2f}" for key in ("dense", "prior", "sparsegpt_update", "learned")
    ]
    assert "maskllm serve --model run/model" in undisturbed.stdout


def test_the_private_ray_is_quiet_and_on_loopback(undisturbed):
    ips = [ipaddress.ip_address(address.removeprefix("::ffff:")) for address in undisturbed.addresses]
    assert ips and all(ip.is_loopback for ip in ips), ips
    assert not any(word in undisturbed.stderr.lower() for word in ("ray", "warning")), undisturbed.stderr


def test_the_driver_hears_of_steps_while_they_run(undisturbed):
    assert undisturbed.heard_at < STEPS


def test_metrics_and_the_last_checkpoints_stay(undisturbed):
    written = losses((undisturbed.out / "metrics.jsonl").read_bytes())
    assert [step for step, _ in written] == list(range(1, STEPS + 1))
    plotted = EventAccumulator(str(undisturbed.out / "tensorboard")).Reload().Scalars("loss")
    assert [point.value for point in plotted] == pytest.approx([loss for _, loss in written])
    assert checkpoints(undisturbed.out) == {STEPS - 2: 2, STEPS: 2}


def test_a_second_call_writes_nothing_whichever_way_it_is_given(undisturbed, flags, monkeypatch):
    out = undisturbed.out
    monkeypatch.chdir(out.parent)
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    report = json.loads((out / "report.json").read_text())
    repeat = ["run", *map(str, flags), "--out", "run"]
    shared = [f".../{Path(word).name}" if word.startswith("/") else word for word in repeat]
    assert parse(shlex.split(report["command"])[1:])[1] == parse(shared)[1]
    assert parse(repeat)[1] == parse(["run", "--config", "run/config.yaml"])[1]
    assert run_json(*repeat)["perplexity"] == report["perplexity"]
    assert run_json("learn", *repeat[1:], "--workers", "1")["perplexity"] == report["perplexity"]
    assert {path: path.stat().st_mtime_ns for path in out.rglob("*")} == before


def test_a_changed_model_text_or_recipe_is_refused_by_name(undisturbed, trained_llama, text_file, tmp_path):
    (tmp_path / "other.txt").write_text(text_file.read_text().replace("Python", "Nohtyp"))
    changes = {
        "the model.": ["--model", save_tiny_model(tmp_path / "model", seed=1)],
        "the data.": ["--data", tmp_path / "other.txt"],
        "--noise was 0, now 0.5.": ["--noise", "0.5"],
    }
    for words, change in changes.items():
        config = undisturbed.out / "config.yaml"
        code, _, err = run_cli("run", "--config", config, "--out", undisturbed.out, *change)
        assert code == 2 and f"What changed: {words}" in err, err


def test_a_model_that_was_pruned_elsewhere_recovers_under_its_own_mask(tiny_llama, text_file, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    text = {"data": text_file, "seq_len": 32, "calibration_samples": 8, "score_windows": 2}
    pruned = prune(model, tiny_tokenizer(), update_weights=True, sparsity=0.4, **text)
    model.save_pretrained(tmp_path / "pruned")
    options = {"mask": tmp_path / "pruned", "update_weights": True, "loss": "next-token", "steps": 20}
    options["embedding_learning_rate"] = 0
    run_here(model=tiny_llama, data=text_file, seq_len=32, eval_windows=8, out=tmp_path / "run", **options)
    assert "The kept weights were changed too" in run_cli("run", "--config", tmp_path / "run/config.yaml")[1]

    scores = json.loads((tmp_path / "run/report.json").read_text())["perplexity"]
    assert scores["learned"] < scores["prior"]
    before = model.state_dict()
    after = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").state_dict()
    assert 0 < len(pruned.names) < 14
    for name, weight in before.items():
        assert torch.equal(after[name] != 0, weight != 0)
        assert torch.equal(after[name], weight) == (name not in pruned)
    export = ["export", "--model", tiny_llama, "--out", tmp_path / "x", "--mask"]
    code, _, err = run_cli(*export, tmp_path / "run/mask.safetensors")
    assert code == 2 and "changed weights" in err, err
    run_json(*export, tmp_path / "run")  # the run has the weights too
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "x").state_dict()
    torch.testing.assert_close(exported, after, rtol=0, atol=0)


def catch_in_a_write(run, out):
    """Suspend the workers at a moment when their newest checkpoint is begun and not whole."""
    workers = run.workers()
    while run.process.poll() is None:
        if max(checkpoints(out)) > saved_step(out):
            for worker in workers:
                worker.suspend()
            wait_until(lambda: all(w.status() == psutil.STATUS_STOPPED for w in workers), "the suspension")
            if max(checkpoints(out)) > saved_step(out):
                return workers
            for worker in workers:
                worker.resume()
    pytest.fail("the run ended first")


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture(scope="module")
def battered(flags, tmp_path_factory):
    """A run that lost a worker, was told to stop, and was killed while it wrote a checkpoint."""
    out = tmp_path_factory.mktemp("battered") / "run"
    with maskllm("run", *flags, "--out", out) as run:
        run.until(lambda: saved_step(out) >= 6, "a checkpoint")
        victim = run.workers()[-1]
        victim.suspend()  # which holds the run in place
        second_writer = run_cli("run", *flags, "--out", out)
        victim.kill()
        run.until(lambda: "died. Restarting from the last checkpoint" in run.stderr, "the restart")
        lost_at = saved_step(out)
        run.until(lambda: saved_step(out) > lost_at + 4, "progress after the restart")
        run.process.send_signal(signal.SIGTERM)
        stopped = run.wait(128 + signal.SIGTERM).stderr
    stopped_at, last_step = saved_step(out), losses((out / "metrics.jsonl").read_bytes())[-1][0]

    with maskllm("run", *flags, "--out", out) as run:
        run.until(
            lambda: saved_step(out) > stopped_at and "Resuming" in run.stderr, "progress after the stop"
        )
        resumed, everyone = run.stderr, run.descendants()
        workers = catch_in_a_write(run, out)
        for process in (run.process, *workers):
            process.kill()
        wait_until(lambda: all(map(is_gone, workers)), "the workers to end")
    return SimpleNamespace(
        out=out,
        second_writer=second_writer,
        stopped=stopped,
        stopped_at=stopped_at,
        last_step=last_step,
        resumed=resumed,
        orphans=everyone,
    )


def test_two_runs_cannot_write_one_folder(battered):
    code, _, err = battered.second_writer
    assert code == 2 and "Another run is writing" in err, err


def test_sigterm_costs_no_step_and_finished_stages_are_not_repeated(battered):
    assert "The same command goes on" in battered.stopped and "Traceback" not in battered.stopped
    assert battered.stopped_at == battered.last_step < STEPS
    assert f"Resuming at step {battered.stopped_at} " in battered.resumed
    assert "Making the prior" in battered.stopped and "Making the prior" not in battered.resumed


def test_after_all_faults_the_mask_is_that_of_the_undisturbed_run(battered, undisturbed, flags, tmp_path):
    out = shutil.copytree(battered.out, tmp_path / "run")
    assert max(checkpoints(out)) > saved_step(out)
    with maskllm("run", *flags, "--out", out, "--json") as run:
        result = json.loads(run.wait().stdout)

    assert result["best_step"] == STEPS
    assert load_mask(out).fingerprint() == load_mask(undisturbed.out).fingerprint()
    assert load_mask(out).fingerprint() != load_mask(out / "prior.safetensors").fingerprint()
    assert losses((out / "metrics.jsonl").read_bytes()) == losses(
        (undisturbed.out / "metrics.jsonl").read_bytes()
    )
    last = sorted(undisturbed.out.glob("checkpoints/*/*"))[-2:]
    for file in last:
        ours = load_file(out / file.relative_to(undisturbed.out))
        torch.testing.assert_close(ours, load_file(file), rtol=0, atol=0)


def test_a_run_begun_on_data_parallel_workers_ends_on_tensor_parallel(battered, undisturbed, flags, tmp_path):
    out = shutil.copytree(battered.out, tmp_path / "run")
    begun = saved_step(out)
    with maskllm("learn", *flags, "--out", out, "--tensor-parallel", "2") as run:
        assert "data parallel 1 x tensor parallel 2" in run.wait().stderr
        assert f"Resuming at step {begun} " in run.stderr

    # Sums in another order drift, from 1e-6 at first to 1e-3. Other samples would move a step by 2e-2.
    ours, theirs = (dict(losses((run / "metrics.jsonl").read_bytes())) for run in (out, undisturbed.out))
    assert max(abs(ours[step] - theirs[step]) for step in range(1, begun + 11)) < 1e-4
    assert ours == pytest.approx(theirs, abs=4e-3)
    mask, expected = load_mask(out), load_mask(undisturbed.out)
    same = torch.cat([(mask[name] == expected[name]).view(-1, 4).all(1) for name in mask.names])
    assert same.float().mean() > 0.99


def test_the_ray_of_a_killed_run_ends_by_itself(battered):
    """Last, since its agents first wait a minute for their head."""
    wait_until(lambda: all(map(is_gone, battered.orphans)), "the rest of Ray to end", seconds=120)
