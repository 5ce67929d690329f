"""Feed-forward methods: what transforms one token."""
