"""Makes untrusted text safe to display."""

import re

CONTROL_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_unprintable(text: str) -> str:
    """Escapes unprintable characters, which could move the cursor, recolour a terminal or reverse the text."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def escape_control_codes(text: str) -> str:
    """For prose, which keeps its line breaks, tabs, wide spaces and joiners."""
    return CONTROL_CODE.sub(lambda code: ascii(code[0])[1:-1], text)
