"""Showing text that is not ours."""


def visible(text: str) -> str:
    """With escapes for whatever would move a cursor, recolour a terminal or turn the writing around."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
