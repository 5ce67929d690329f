"""Models that induce syntactic structure, each in its published form."""
