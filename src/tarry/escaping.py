"""Makes untrusted text safe to display."""


def escape_unprintable(text: str) -> str:
    """Escapes unprintable characters, which could move the cursor, recolour a terminal or reverse the text."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
