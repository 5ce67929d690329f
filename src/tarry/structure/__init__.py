"""Models that induce syntactic structure, with one file for each paper."""
