"""Quality and cost on held-out text."""
