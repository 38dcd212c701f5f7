"""Masks, and the files that hold them."""

from maskllm.masks.load import MASK_FILE, changed_weights, find_mask, load_mask, mask_of_model
from maskllm.masks.mask import Mask, difference

__all__ = ["MASK_FILE", "Mask", "changed_weights", "difference", "find_mask", "load_mask", "mask_of_model"]
