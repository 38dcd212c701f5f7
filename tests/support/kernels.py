"""What the tests of the CUDA kernels share."""

import shutil
import subprocess

import pytest
import torch

from maskllm.kernels.sparse_linear.candidates import Gpu
from maskllm.kernels.sparse_linear.tuning import describe_gpu

H100, A100, RTX_3090 = Gpu(True, 132, 232448), Gpu(False, 108, 166912), Gpu(False, 82, 101376)
DTYPES = [torch.bfloat16, torch.float16]


def needs_hopper(needed=True):
    if needed and not describe_gpu(0).hopper:
        pytest.skip("needs a Hopper GPU")


def check_compiles(source, architecture, folder):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    (folder / "kernel.cu").write_text(source)
    target = f"-gencode=arch=compute_{architecture},code=sm_{architecture}"
    command = ["nvcc", "-cubin", "-std=c++17", target, "-Xptxas=-v", "kernel.cu"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(" 0 bytes stack frame, 0 bytes spill") == source.count("__global__")
    assert "Performance Loss" not in done.stderr
