"""Sampling text with a cache."""
