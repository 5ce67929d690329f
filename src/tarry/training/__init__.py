"""Training runs that can be stopped at any moment and resumed."""
