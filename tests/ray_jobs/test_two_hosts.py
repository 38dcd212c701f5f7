"""Two Ray nodes on a private link, in network namespaces that reach nothing else."""

import json
import os
import secrets
import shutil
import sys

import pytest

from ray_jobs.cluster.connection import private_home
from support.runs import TINY, started

# As on Debian, the host's name resolves to a loopback address.
HOSTS = """
hostname node; echo '127.0.1.1 node' | cat - /etc/hosts > "$TMPDIR/hosts"
mount --bind "$TMPDIR/hosts" /etc/hosts
unshare --net sleep 900 & other=$!
until [ "$(readlink /proc/$other/ns/net)" != "$(readlink /proc/self/ns/net)" ]; do sleep 0.1; done
there="nsenter --target $other --net"
ip link add near type veth peer name far netns $other
ip address add 192.0.2.1/24 dev near; ip link set near up; ip link set lo up
$there sh -c 'ip address add 192.0.2.2/24 dev far; ip link set far up; ip link set lo up'
start="$0 -m ray.scripts.scripts start --num-cpus=1 --object-store-memory=100000000 --disable-usage-stats"
$start --head --node-ip-address=192.0.2.1 --include-dashboard=false --temp-dir="$TMPDIR/ray" >&2
$there $start --address=192.0.2.1:6379 --node-ip-address=192.0.2.2 >&2
"$0" -m ray_jobs "$@" --address 192.0.2.1:6379
"""


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() or not shutil.which("ip"), reason="needs root and iproute2")
def test_workers_on_two_hosts_finish_a_run(trained_llama, text_file, tmp_path):
    env = {name: value for name, value in os.environ.items() if "IFNAME" not in name} | private_home(tmp_path)
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_worker_niceness": "0"}
    env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled"}
    # In a namespace of processes too, so that all of Ray ends with the script.
    apart = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
    flags = ["--model", trained_llama, "--data", text_file, "--out", tmp_path / "run", *TINY, "--steps", 20]
    flags += ["--workers", 2, "--max-restarts", 0]  # a node has room for one
    with started([*apart, "sh", "-ec", HOSTS, sys.executable, "learn", *flags], env=env) as run:
        assert "data parallel 2" in run.wait().stderr
    report = json.loads((tmp_path / "run/report.json").read_text())
    assert report["best_step"] == 20 and report["perplexity"]["learned"] < report["perplexity"]["prior"]
