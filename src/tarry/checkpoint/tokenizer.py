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
from tarry.files import read_small_file

GENERATION_CONFIG = "generation_config.json"
FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    GENERATION_CONFIG,
    "chat_template.jinja",
)

# Byte-level tokenizers write a printable byte as itself, and any other byte as a letter from U+0100 on.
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
        eos_ids = self._json(GENERATION_CONFIG).get("eos_token_id")
        self._generation_eos_ids: list[int] = [eos_ids] if isinstance(eos_ids, int) else list(eos_ids or ())
        self._added_ids = set(self.backend.get_added_tokens_decoder())
        self._bytes_cache: dict[int, bytes] = {}
        if self.config.get(MARK, RULE) != RULE:
            raise ValueError(f"its {MARK} is {self.config[MARK]!r}, which this release does not know")
        self._greedtok = GreedTokEncoder(self.backend) if MARK in self.config else None

    @staticmethod
    def load(source: str | Path) -> Tokenizer:
        """Loads the tokenizer of a folder or a hub name."""
        if (tokenizer := Tokenizer.read(locate(source, FILES))) is None:
            raise TarryError(f"{source} has no tokenizer.json; choose a tokenizer that has one")
        return tokenizer

    @staticmethod
    def read(folder: Path) -> Tokenizer | None:
        """Returns None if the folder has no tokenizer.json."""
        files = {name: read_small_file(folder / name) for name in FILES if (folder / name).is_file()}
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
        """The ids that the tokenizer puts before a text: a BOS token, or nothing."""
        encoding = self.backend.encode("a")
        return encoding.ids[: encoding.special_tokens_mask.index(0)]

    @cached_property
    def end_id(self) -> int | None:
        """The token that separates documents."""
        if (token := self.special_token("eos_token")) is not None:
            return self.backend.token_to_id(token)
        return self._generation_eos_ids[0] if self._generation_eos_ids else None

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end a generation."""
        return frozenset(token for token in (self.end_id, *self._generation_eos_ids) if token is not None)

    def special_token(self, role: str) -> str | None:
        token = self.config.get(role)
        return token["content"] if isinstance(token, dict) else token

    def encode(self, text: str, *, start: bool = True) -> list[int]:
        """With `start`, the ids begin with a BOS token if the tokenizer uses one."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise TarryError(f"the text is not valid Unicode at character {error.start}; give UTF-8") from None
        return (self.start_ids if start else []) + self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Encodes each text without a BOS token."""
        if self._greedtok is not None:
            return [self._greedtok(text) for text in texts]
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_bytes(self, data: bytes) -> list[int]:
        """Returns ids whose `token_bytes` join to exactly `data`. A special token's name is encoded as plain text."""
        if not isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel) or self.backend.normalizer:
            raise TarryError("this tokenizer changes its input, so it cannot encode bytes; pass text to encode instead")
        names = (token.content for token in self.backend.get_added_tokens_decoder().values())
        # Invalid UTF-8 is encoded byte by byte, and so is the first character of a special token's name.
        bytewise = "|".join(["[\udc80-\udcff]", *(f"(?={re.escape(name)})." for name in names)])
        ids: list[Any] = []
        parts = re.split(f"({bytewise})", data.decode(errors="surrogateescape"), flags=re.DOTALL)
        for index, part in enumerate(parts):
            if index % 2:  # re.split puts the matches at odd indices
                ids += (self.backend.token_to_id(BYTE_ALPHABET[byte]) for byte in part.encode(errors="surrogateescape"))
            else:
                ids += self.encode(part, start=False)
        if None in ids:
            raise TarryError("this tokenizer lacks a token for one of these bytes; use another tokenizer")
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text, without special tokens."""
        return self.backend.decode(list(ids))

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that a token adds within a text: maybe part of a character, or none for a special token."""
        if token not in self._bytes_cache:
            self._bytes_cache[token] = self._compute_token_bytes(token)
        return self._bytes_cache[token]

    def _compute_token_bytes(self, token: int) -> bytes:
        name = self.backend.id_to_token(token)
        if name is None:
            return b""
        if token not in self._added_ids:
            if isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel):
                return bytes(BYTE_ALPHABET.index(char) for char in name)
            if re.fullmatch(r"<0x[0-9A-F]{2}>", name):
                return bytes.fromhex(name[3:5])
        word = self.encode("a", start=False)  # a token that is decoded alone may lose its leading space
        return self.decode([*word, token]).removeprefix(self.decode(word)).encode()

    def _json(self, name: str) -> dict[str, Any]:
        return dict(json.loads(self.files.get(name, b"{}")))
