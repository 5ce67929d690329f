"""Depth methods: which blocks a token passes through."""
