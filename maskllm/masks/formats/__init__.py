"""Readers for the mask files of other tools."""
