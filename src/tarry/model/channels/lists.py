"""The room that a token's lists of channels take. `loops.py` says what they hold."""

from typing import Any

from tarry.formats.int8.layout import INPUT_GROUP

LIST_HEADER = 20  # bytes for each group in a token's lists of channels
LIST_SLACK = 128  # A list has room for this many more entries, which are only prefetched.
MAX_LISTED_INPUTS = 1 << 16


def list_capacity(inputs: Any) -> Any:
    """The entries that a list of channels has room for. Each takes three bytes."""
    return inputs + LIST_SLACK


def lists_width(inputs: int) -> int:
    """The room, in floats, for a token's headers and its two lists of channels."""
    return (inputs // INPUT_GROUP * LIST_HEADER + 2 * 3 * list_capacity(inputs)) // 4
