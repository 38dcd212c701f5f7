import json
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from maskllm.errors import UserError
from maskllm.io import lease
from maskllm.io.storage import Location

BEAT = 0.2
HOLD = f"""
import sys, time
from maskllm.io.storage import Location
from maskllm.io import lease
lease.BEAT_SECONDS = {BEAT}
with lease.exclusive(Location(sys.argv[1])):
    print("held", flush=True)
    time.sleep(600)
"""


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", BEAT)


@contextmanager
def other_run(folder):
    with subprocess.Popen([sys.executable, "-c", HOLD, folder], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "held\n"
            yield process
        finally:
            process.kill()


def test_a_second_writer_is_refused_until_the_first_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "SILENT_BEATS", 10_000)  # neither answer may come from waiting that long
    folder = Location(tmp_path)
    with other_run(tmp_path) as other:
        with pytest.raises(UserError, match=f"Another run is writing .*process {other.pid}"):
            lease.exclusive(folder).__enter__()
        assert lease.holder(folder)["pid"] == other.pid
    with lease.exclusive(folder) as writer:
        assert lease.holder(folder)["id"] == writer
    assert lease.holder(folder) is None


def test_a_silent_writer_is_replaced_and_ends_itself_on_waking(tmp_path):
    with other_run(tmp_path) as other:
        beat = lease.holder(Location(tmp_path))
        while lease.holder(Location(tmp_path)) == beat:  # suspend it between two beats
            pass
        other.send_signal(signal.SIGSTOP)
        with lease.exclusive(Location(tmp_path)) as writer:
            other.send_signal(signal.SIGCONT)
            assert other.wait(60) == 2
            assert lease.holder(Location(tmp_path))["id"] == writer


def test_a_writer_on_a_machine_that_is_gone_is_replaced(tmp_path):
    (tmp_path / lease.LEASE).write_text(json.dumps({"id": "x", "pid": 1, "pid_space": "elsewhere"}))
    with lease.exclusive(Location(tmp_path)) as writer:
        assert lease.holder(Location(tmp_path))["id"] == writer


def test_of_runs_that_start_together_one_writes(tmp_path):
    start, decided, outcomes = threading.Barrier(4), threading.Barrier(4), []

    def claim():
        start.wait()
        try:
            with lease.exclusive(Location(tmp_path)):
                outcomes.append("writes")
                decided.wait(60)
        except UserError:
            outcomes.append("refused")
            decided.wait(60)

    threads = [threading.Thread(target=claim) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(outcomes) == ["refused"] * 3 + ["writes"]


def test_a_worker_ends_when_the_holder_is_killed(tmp_path):
    with other_run(tmp_path) as holder:
        script = HOLD.replace(
            "exclusive(Location(sys.argv[1]))", "serving(Location(sys.argv[1]), sys.argv[2])"
        )
        command = [sys.executable, "-c", script, tmp_path, lease.holder(Location(tmp_path))["id"]]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
            try:
                assert worker.stdout.readline() == "held\n"
                with pytest.raises(subprocess.TimeoutExpired):
                    worker.wait(2 * BEAT)
                holder.kill()
                assert worker.wait(60) == 2
            finally:
                worker.kill()
