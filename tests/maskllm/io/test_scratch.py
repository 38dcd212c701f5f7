import subprocess
import sys
from pathlib import Path

from maskllm.io.scratch import Scratch

HOLD = """
import sys, time
from maskllm.io.scratch import Scratch
with Scratch(sys.argv[1]) as folder:
    print(folder, flush=True)
    time.sleep(600)
"""


def test_only_the_folder_of_a_killed_process_is_cleared(tmp_path):
    (foreign := tmp_path / "maskllm-clone").mkdir()
    kept = Scratch(tmp_path)
    kept.keep()
    with subprocess.Popen([sys.executable, "-c", HOLD, tmp_path], stdout=subprocess.PIPE, text=True) as other:
        try:
            theirs = Path(other.stdout.readline().strip())
            with Scratch(tmp_path) as ours:
                assert set(tmp_path.iterdir()) == {foreign, kept.path, theirs, ours}
        finally:
            other.kill()
    with Scratch(tmp_path):
        assert not theirs.exists()
    assert set(tmp_path.iterdir()) == {foreign, kept.path}
