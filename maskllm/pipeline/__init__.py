"""A whole run, from text to a scored sparse model."""
