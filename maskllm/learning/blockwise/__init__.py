"""The blockwise recipe: one block at a time is on the device, and learns to match the dense one's output."""
