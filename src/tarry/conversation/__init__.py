"""Conversations: their one normal form, and how a model's chat template writes them. Training and serving share it."""
