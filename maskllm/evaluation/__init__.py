"""Scoring models: perplexity by named protocols, LAMBADA, and distance from a reference model."""
