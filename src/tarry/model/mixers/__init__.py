"""Mixers: how tokens exchange information."""
