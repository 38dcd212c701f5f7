"""Choosing torch's attention kernel."""

from contextlib import AbstractContextManager

from torch.nn.attention import SDPBackend, sdpa_kernel


def changing_lengths() -> AbstractContextManager[object]:
    """Without cuDNN, torch's choice on Hopper. It plans each new length, in about a quarter of a second."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
