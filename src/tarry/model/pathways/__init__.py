"""Pathways: which earlier representations a block reads."""
