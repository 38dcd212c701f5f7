"""What a run keeps of itself: progress, checkpoints and the best mask."""
