"""Mask learning on Ray Train."""
