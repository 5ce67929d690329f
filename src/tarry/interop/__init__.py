"""Adapters for transformers and lm-evaluation-harness. Each needs an optional dependency."""
