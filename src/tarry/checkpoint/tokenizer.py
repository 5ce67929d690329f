"""A model's tokenizer, kept as the files that transformers reads."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from tarry.checkpoint.greedtok import MARK, RULE, GreedTokEncoder
from tarry.checkpoint.hub import locate
from tarry.errors import TarryError, first_line
from tarry.files import read_whole

GENERATION_CONFIG = "generation_config.json"
FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    GENERATION_CONFIG,
    "chat_template.jinja",
)

# How byte-level tokenizers write each byte: as itself if that is printable, otherwise as a letter from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
BYTE_ALPHABET = [chr(256 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte) for byte in range(256)]


class Tokenizer:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        """`files` are saved with the model byte for byte, so nothing in them is lost."""
        self.files = dict(files)
        self.backend = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        self.backend.no_truncation()
        self.backend.no_padding()
        self.config = self._json("special_tokens_map.json") | self._json("tokenizer_config.json")
        ends = self._json(GENERATION_CONFIG).get("eos_token_id")
        self._listed_ends: list[int] = [ends] if isinstance(ends, int) else list(ends or ())
        self._added = set(self.backend.get_added_tokens_decoder())
        self._bytes: dict[int, bytes] = {}
        if self.config.get(MARK, RULE) != RULE:
            raise ValueError(f"its {MARK} is {self.config[MARK]!r}, which this release does not know")
        self._partition = GreedTokEncoder(self.backend) if MARK in self.config else None

    @staticmethod
    def load(source: str | Path) -> Tokenizer:
        """From a folder or a hub name."""
        if (tokenizer := Tokenizer.read(locate(source, FILES))) is None:
            raise TarryError(f"{source} has no tokenizer.json; choose a tokenizer that has one")
        return tokenizer

    @staticmethod
    def read(folder: Path) -> Tokenizer | None:
        """None if the folder has no tokenizer.json."""
        files = {name: read_whole(folder / name) for name in FILES if (folder / name).is_file()}
        if "tokenizer.json" not in files:
            return None
        try:
            return Tokenizer(files)
        except Exception as error:  # tokenizers raises nothing more specific
            raise TarryError(
                f"the tokenizer in {folder} is damaged ({first_line(error)}); restore it or download it again"
            ) from error

    @cached_property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    @cached_property
    def start_ids(self) -> list[int]:
        """What the tokenizer's own rule puts before a text: a BOS token, or nothing."""
        encoding = self.backend.encode("a")
        return encoding.ids[: encoding.special_tokens_mask.index(0)]

    @cached_property
    def end_id(self) -> int | None:
        """The token that separates documents."""
        if (token := self.special_token("eos_token")) is not None:
            return self.backend.token_to_id(token)
        return self._listed_ends[0] if self._listed_ends else None

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """Tokens that end a generation."""
        return frozenset(token for token in (self.end_id, *self._listed_ends) if token is not None)

    def special_token(self, role: str) -> str | None:
        token = self.config.get(role)
        return token["content"] if isinstance(token, dict) else token

    def encode(self, text: str, *, start: bool = True) -> list[int]:
        """`start` follows the tokenizer's own rule about a BOS token; False never adds one."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise TarryError(f"the text is not valid Unicode at character {error.start}; give UTF-8") from None
        return (self.start_ids if start else []) + self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """With no BOS token."""
        if self._partition is not None:
            return [self._partition(text) for text in texts]
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_bytes(self, data: bytes) -> list[int]:
        """Ids whose `token_bytes` spell any data exactly, so a special token's name is plain text here."""
        if not isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel) or self.backend.normalizer:
            raise TarryError("this tokenizer changes its input, so it cannot encode bytes; use encode, on text")
        names = (token.content for token in self.backend.get_added_tokens_decoder().values())
        # What is not UTF-8 goes byte by byte, and so does the first character of a name.
        alone = "|".join(["[\udc80-\udcff]", *(f"(?={re.escape(name)})." for name in names)])
        ids: list[Any] = []
        for place, part in enumerate(re.split(f"({alone})", data.decode(errors="surrogateescape"), flags=re.DOTALL)):
            if place % 2:
                ids += (self.backend.token_to_id(BYTE_ALPHABET[own]) for own in part.encode(errors="surrogateescape"))
            else:
                ids += self.encode(part, start=False)
        if None in ids:
            raise TarryError("this tokenizer lacks a token for one of these bytes; use another")
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """The text, without special tokens."""
        return self.backend.decode(list(ids))

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character. Special tokens add nothing."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def _spell(self, token: int) -> bytes:
        name = self.backend.id_to_token(token)
        if name is None:
            return b""
        if token not in self._added:
            if isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel):
                return bytes(BYTE_ALPHABET.index(char) for char in name)
            if re.fullmatch(r"<0x[0-9A-F]{2}>", name):
                return bytes.fromhex(name[3:5])
        word = self.encode("a", start=False)  # alone, a token may lose its leading space
        return self.decode([*word, token]).removeprefix(self.decode(word)).encode()

    def _json(self, name: str) -> dict[str, Any]:
        return dict(json.loads(self.files.get(name, b"{}")))
