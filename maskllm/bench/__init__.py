"""Timing a sparse model against its dense form."""
