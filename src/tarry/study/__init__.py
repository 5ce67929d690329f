"""Experiments of several runs, and looking inside one model."""
