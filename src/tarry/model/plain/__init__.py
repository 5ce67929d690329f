"""What the methods that are plain modules, and not parts of the decoder, have in common."""
