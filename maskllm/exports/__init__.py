"""Writing a masked model as a folder that other programs load."""
