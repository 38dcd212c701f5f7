"""A newcomer's road: install outside the checkout, then type what the first pages of the manual say."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import httpx
import pytest

import maskllm
from maskllm.report.run import RunReport
from support.data import jsonl
from support.manual import shell_lines
from support.models import english
from support.ray import ROOT, STARTUP, free_port, kill_tree, wait_until
from support.runs import one_thread
from support.serving import TEMPLATE

pytestmark = pytest.mark.slow

PACKAGES = ("maskllm", "ray_jobs", "serve")


def section(title):
    page = (ROOT / "docs/getting-started.md").read_text()
    return shell_lines(page.split(f"\n## {title}\n")[1].split("\n## ")[0])


def call(*command, exit_code=0, **settings):
    done = subprocess.run(command, capture_output=True, text=True, timeout=1500, **settings)
    assert done.returncode == exit_code, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's files, committed to a repository of their own."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("needs git and a clone")
    folder = tmp_path_factory.mktemp("repository")
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--message=Test"]):
        call(*git, *arguments, cwd=folder)
    return folder


class Newcomer:
    """A new environment that holds only maskllm, and borrows its dependencies from this one."""

    def __init__(self, folder, source, **variables):
        venv.create(folder / "venv", symlinks=True)
        (self.packages,) = (folder / "venv").glob("lib/python*/site-packages")
        # A plain path, so the hook of this environment's editable install is not run.
        (self.packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        self.folder, self.port = folder, free_port()
        self.env = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        self.env["PYTHONPATH"] = str(STARTUP)
        self.env |= {"PATH": f"{folder}/venv/bin:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
        self.env |= {name: str(value) for name, value in variables.items()}
        offline = "--no-index --no-deps --no-build-isolation --ignore-installed"
        self.type(f"python -m pip install {offline} {shlex.quote(source)}")

    def type(self, line, exit_code=0):
        line = line.replace("8000", str(self.port))
        return call("bash", "-c", line, exit_code=exit_code, cwd=self.folder, env=self.env)

    @contextlib.contextmanager
    def serving(self, line):
        log = self.folder / "serve.log"
        command = ["bash", "-c", f"exec {line.replace('8000', str(self.port))}"]
        with log.open("w") as output:
            server = subprocess.Popen(command, cwd=self.folder, env=self.env, stdout=output, stderr=output)
        try:
            wait_until(
                lambda: server.poll() is not None or "Serving at" in log.read_text(), "the server", 900
            )
            assert server.poll() is None, log.read_text()
            url = f"http://127.0.0.1:{self.port}"
            assert httpx.get(url, timeout=60).text == (ROOT / "serve/page.html").read_text()
            yield url
            server.send_signal(signal.SIGINT)
            assert server.wait(timeout=300) == 0, log.read_text()
        finally:
            if server.poll() is None:
                kill_tree(server.pid)
                server.wait()

    def check_install(self, repository):
        """Every file of the packages is there, kernel sources and pages too, and is what gets imported."""
        for name in call("git", "ls-files", *PACKAGES, "recipes", cwd=repository).splitlines():
            assert (self.packages / re.sub("^recipes/", "maskllm/config/recipes/", name)).exists(), name
        for package in PACKAGES:
            found = self.type(f"python -c 'import {package}; print({package}.__file__)'")
            assert Path(found.strip()).is_relative_to(self.packages)


@pytest.fixture(scope="module")
def first_run(repository, trained_llama, text_file, tmp_path_factory):
    """A newcomer who has installed a wheel, and typed the page up to its last two lines."""
    folder = tmp_path_factory.mktemp("newcomer")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)
    user = Newcomer(folder, str(next(folder.glob("*.whl"))), MODEL=trained_llama, TEXT=text_file)
    user.check_install(repository)
    steps = [line for line in section("A first run")[:-2] if not re.match("MODEL=|TEXT=", line)]
    return user, "".join(map(user.type, steps))


def test_the_first_run_from_a_wheel(first_run):
    if not shutil.which("curl"):
        pytest.skip("curl is not on PATH")
    user, printed = first_run
    runs, (serve, curl) = user.folder / "runs", section("A first run")[-2:]
    report = RunReport.load(runs / "demo")
    assert {"dense", "prior", "learned"} <= report.perplexity.keys()
    learned = f"{report.perplexity['learned']:,.2f}"
    assert learned in printed
    assert learned in (runs / "demo/report.html").read_text()
    for export in ("demo/model", "demo-packed"):
        assert f"{report.perplexity['learned']:.2f}" in (runs / export / "README.md").read_text()
    with user.serving(serve) as url:
        assert json.loads(user.type(curl))["usage"]["completion_tokens"] > 0
        answer = httpx.post(f"{url}/v1/perplexity", json={"text": "A class is an object."}, timeout=300)
        assert answer.json()["perplexity"] > 1


def test_the_python_function_leaves_the_same_mask_and_folder(first_run, tmp_path):
    there = first_run[0].folder / "runs/demo"
    with one_thread():
        report = maskllm.run(config=there / "config.yaml", out=tmp_path)
    masks = (tmp_path, there, there / "prior.safetensors")
    ours, theirs, prior = (maskllm.load_mask(path).fingerprint() for path in masks)
    assert ours == theirs != prior
    assert report.perplexity == pytest.approx(RunReport.load(there).perplexity)
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in there.iterdir()}


def test_a_git_url_installs_the_same_files_and_plans_the_real_run(repository, tiny_llama, tmp_path):
    user = Newcomer(tmp_path, f"git+{repository.as_uri()}", MODEL=tiny_llama)
    user.check_install(repository)
    assert user.type(section("A real run")[0])


def test_the_road_from_a_log_to_a_checked_server(repository, trained_llama, tmp_path):
    model = shutil.copytree(trained_llama, tmp_path / "dense")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    words = sorted(set(re.findall("[a-z]{4,}", english())))
    turns = [{"user": f"Is {word} long?", "assistant": "yes" if word[6:] else "no"} for word in words]
    requests = [{"messages": [{"role": r, "content": text} for r, text in chat.items()]} for chat in turns]
    logs = {"LOG": jsonl(tmp_path / "log.jsonl", requests[:200])}
    logs["NEW_LOG"] = jsonl(tmp_path / "new.jsonl", requests[200:220])
    user = Newcomer(tmp_path, str(repository), MODEL=model, **logs)
    run, serve, check = shell_lines((ROOT / "docs/task.md").read_text())
    short = "--reply-tokens 4 --device cpu --json"

    learned = json.loads(user.type(f"{run} --steps 2 --seq-len 64 --max-hours 1e-6 {short}"))
    with user.serving(f"{serve} --engine transformers"):
        served = json.loads(user.type(f"{check} {short}", exit_code=1))
    for decision in (learned["decision"], served["decision"]):  # so few examples cannot show a pass
        assert decision["examples"] >= 20 and decision["outcome"] != "pass", decision
        assert (decision["margin"], decision["failed_requests"]) == (1, 0)
    assert served["engine"] == "server"
