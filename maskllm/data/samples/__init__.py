"""From tokens to batches: splits, windows, packing and order."""
