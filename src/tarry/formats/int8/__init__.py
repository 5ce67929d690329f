"""Symmetric int8, with a scale for each output and each group of inputs."""
