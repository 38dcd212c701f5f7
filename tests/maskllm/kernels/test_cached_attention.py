"""Run as a script, this checks the fused kernel in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

from maskllm.kernels.cached_attention import reference

# Heads, those of keys, and the widths of keys and values.
SHAPES = [(4, 4, 64, 64), (6, 2, 8, 8), (20, 1, 80, 80), (2, 2, 192, 128), (4, 2, 256, 256)]
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def check(attend, shape, dtype, device, count=1):
    heads, shared, key_width, value_width = shape
    torch.manual_seed(0)
    query = torch.randn(4, count, heads, key_width).transpose(1, 2)
    keys, values = (torch.randn(4, shared, 208, width) for width in (key_width, value_width))
    query, keys, values = (x.to(device, dtype) for x in (query, keys, values))
    slots = torch.arange(208, device=device)
    # No padding, a little, whole tiles of it, and all but the token itself.
    padding = slots[[0, 5, 140, 200], None, None]
    seen = (slots >= padding) & (slots <= slots[200 : 200 + count, None])
    found = attend(query, keys, values, seen, scale := 3 / key_width**0.5)

    keys, values = (x.double().repeat_interleave(heads // shared, 1) for x in (keys, values))
    scores = (query.double() @ keys.mT * scale).masked_fill(~seen[:, None], -torch.inf)
    torch.testing.assert_close(found.double(), scores.softmax(-1) @ values, rtol=0, atol=TOLERANCES[dtype])


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_reference_is_attention_to_what_was_seen(shape, count):
    check(reference.attend, shape, torch.float32, "cpu", count)


def test_the_interpreted_kernel_is_too():
    pytest.importorskip("triton")
    subprocess.run([sys.executable, "-P", __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_kernel_is_too(shape, dtype):
    from maskllm.kernels.cached_attention import fused

    check(fused.attend, shape, dtype, "cuda")


if __name__ == "__main__":
    from maskllm.kernels.cached_attention import fused

    for shape in SHAPES:
        for dtype in torch.float32, torch.float16:  # the interpreter cannot multiply bfloat16
            check(fused.attend, shape, dtype, "cpu")
