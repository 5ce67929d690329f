"""Reading text and generating tasks, and turning both into rows of token ids."""
