"""Measures the quality, cost and speed of a model on held-out data."""
