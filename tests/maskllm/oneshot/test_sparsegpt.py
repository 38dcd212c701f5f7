import os
import subprocess
import sys

import pytest
import torch

from maskllm.model.patterns import Pattern
from maskllm.oneshot.sparsegpt import factorize, sparsegpt, sweep_columns
from maskllm.oneshot.statistics import Moments

TARGETS = [Pattern(2, 4), Pattern(1, 4), Pattern(4, 8), Pattern(2, 6), 0.6]


def problem(rows, columns, device="cpu"):
    generator = torch.Generator().manual_seed(columns)
    mix = torch.eye(columns) + 0.1 * torch.randn(columns, columns, generator=generator)
    x = torch.randn(4 * columns, columns, generator=generator) @ mix
    return torch.randn(rows, columns, generator=generator).to(device), (x.T @ x).to(device)


def brain_surgeon(weight, hessian, target):
    """The definition in float64: invert what is left of the Hessian anew for each column."""
    w, h = weight.double(), hessian.double()
    h = h + 0.01 * h.diag().mean() * torch.eye(len(h))
    rows = [torch.linalg.solve(h[j:, j:], torch.eye(len(h) - j)[0].double()) for j in range(len(h))]
    pivots = torch.stack([row[0] for row in rows])
    keep = torch.ones_like(w, dtype=torch.bool)
    group = target.group if isinstance(target, Pattern) else 128
    for j, row in enumerate(rows):
        if j % group == 0:
            cost = w[:, j : j + group] ** 2 / pivots[j : j + group]
            if isinstance(target, Pattern):
                limit = cost.kthvalue(group - target.kept, dim=1, keepdim=True).values
            else:
                limit = cost.flatten().kthvalue(round(target * cost.numel())).values
            keep[:, j : j + group] = cost > limit
        w[:, j:] -= torch.outer(w[:, j] * ~keep[:, j] / row[0], row)
    return keep, w * keep


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_solver_matches_the_definition(target):
    weight, hessian = problem(7, 168)
    expected_keep, expected = brain_surgeon(weight, hessian, target)
    keep = sparsegpt(weight, factorize(hessian, 0.01), target)
    assert torch.equal(keep, expected_keep)
    torch.testing.assert_close(weight.double(), expected, atol=1e-4, rtol=0)


def test_damping_rises_until_the_hessian_factors_and_then_gives_up():
    rank_one = torch.ones(16, 16)
    assert factorize(rank_one + torch.eye(16), 0).damping == 0
    assert factorize(rank_one, 0).damping == 0.01
    assert factorize(torch.tensor([[1.0, 1.5], [1.5, 1.0]]), 0).damping == 1
    assert factorize(torch.tensor([[1.0, 99.0], [99.0, 1.0]]), 0) is None


def assert_kernel_matches_twin(device, rows, columns, targets):
    from maskllm.oneshot import sweep_kernel

    for target in targets:
        weight, hessian = problem(rows, columns, device)
        weight[0], weight[1, :-1] = 0, 0  # ties
        factor, other = factorize(hessian, 0.01), weight.clone()
        keep = sparsegpt(weight, factor, target, sweep_kernel.sweep_columns)
        expected = sparsegpt(other, factor, target, sweep_columns)
        # Rounding may settle a near tie the other way, and the rest of that row then differs.
        same = (keep == expected).all(1)
        assert same[:2].all() and same.float().mean() >= 0.98, target
        torch.testing.assert_close(weight[same], other[same], atol=1e-4, rtol=0)


def test_interpreted_kernel_matches_its_twin():
    pytest.importorskip("triton")
    # Triton reads the variable when it is imported, so this takes a process of its own.
    done = subprocess.run(
        [sys.executable, "-P", __file__],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
def test_kernel_matches_its_twin():
    assert_kernel_matches_twin("cuda", 203, 408, TARGETS)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("full", [True, False])
def test_moments_of_inputs_whose_squares_overflow_float16(device, dtype, full):
    width = 1100 if device == "cuda" else 300  # more than one strip
    x = (300 + 30 * torch.randn(2, 2, 20, width, generator=torch.Generator().manual_seed(0))).to(
        device, dtype
    )
    moments = Moments(width, full, x.device)
    for batch in x:
        moments.add(batch)
    exact = x.flatten(0, 2).double().T @ x.flatten(0, 2).double()
    found, expected = (moments.hessian(), exact) if full else (moments.diagonal(), exact.diagonal())
    torch.testing.assert_close(found, expected.float(), rtol=1e-5, atol=0)


if __name__ == "__main__":
    assert_kernel_matches_twin("cpu", 3, 136, [Pattern(2, 4), 0.6])
    assert_kernel_matches_twin("cpu", 5, 24, [Pattern(4, 8), Pattern(2, 6)])
