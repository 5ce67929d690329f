"""Sizes far beyond real use, past which input is refused before it can exhaust the machine."""

from typing import Any

RECORD_CHARACTERS = 100_000_000  # a line of JSON, a row of a table; a plain text file is streamed, and has no limit
SETTINGS_BYTES = 1_000_000  # a TOML file
JSON_BYTES = 256_000_000  # a model's config, its index of shards or its tokenizer
NESTING = 100
LAYERS = 1024
EXPERTS = 1024
# Text shrinks about fivefold. A file may unpack to this much, and beyond that to this multiple of its own size.
UNPACKED_BYTES, UNPACKED_RATIO = 200_000_000, 200

TOO_DEEP = f"it nests more than {NESTING} levels deep; flatten it"
TOO_LONG = f"a record has more than {RECORD_CHARACTERS:,} characters; split it, or save it as plain text"


def nests_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(NESTING + 1):
        containers = [own for own in level if isinstance(own, dict | list)]
        if not containers:
            return False
        level = [inner for own in containers for inner in (own.values() if isinstance(own, dict) else own)]
    return True
