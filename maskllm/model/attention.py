"""Choosing torch's attention kernel."""

from contextlib import AbstractContextManager

from torch.nn.attention import SDPBackend, sdpa_kernel


def changing_lengths() -> AbstractContextManager[object]:
    """For decoding. cuDNN, which torch may pick on a recent GPU, builds a plan for each new length."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
