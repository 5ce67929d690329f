"""Generating text: one engine with continuous batching, and the functions that call it."""
