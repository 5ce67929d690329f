"""The pieces that every method shares."""
