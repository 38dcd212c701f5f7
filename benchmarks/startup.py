"""Time a whole `maskllm run` stage by stage, with empty compiler caches.

python benchmarks/startup.py [--peer OLDER_CHECKOUT] -- --model M --data D --steps 500
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--peer", type=Path, help="Another checkout, to time after this one.")
parser.add_argument("flags", nargs="+", help="For `maskllm run`. Give absolute paths.")
args = parser.parse_args()


def seconds_of(checkout):
    with tempfile.TemporaryDirectory() as scratch:
        caches = {name: f"{scratch}/{name}" for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
        path = os.pathsep.join([str(checkout), *filter(None, [os.environ.get("PYTHONPATH")])])
        command = [sys.executable, "-m", "ray_jobs", "run", "--out", f"{scratch}/run", *args.flags]
        env, times = os.environ | caches | {"PYTHONPATH": path}, [time.monotonic()]
        with subprocess.Popen(command, cwd=checkout, env=env, stderr=subprocess.PIPE, text=True) as run:
            for line in filter(str.strip, run.stderr):
                times.append(time.monotonic())
                print(f"{times[-1] - times[0]:6.1f} s  {line.strip()[:150]}", flush=True)
        times.append(time.monotonic())
    if run.returncode:
        sys.exit(f"The run in {checkout} failed.")
    total, silence = times[-1] - times[0], max(after - before for before, after in pairwise(times))
    first = times[1] - times[0]
    print(f"\n{total:.1f} s in all; first line after {first:.1f} s; longest silence {silence:.1f} s\n")
    return total


ours = seconds_of(Path(__file__).resolve().parents[1])
if args.peer:
    print(f"This checkout takes {ours / seconds_of(args.peer.resolve()):.2f} of the peer's time.")
