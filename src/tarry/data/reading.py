"""The settings that say how data is read, which every command that takes data shares."""

import codecs
import hashlib
from pathlib import Path
from typing import Any, Literal

from pydantic import field_validator

from tarry.checkpoint.chat_template import PLAIN_TEMPLATE, template_source
from tarry.checkpoint.gguf.file import is_gguf
from tarry.checkpoint.tokenizer import Tokenizer
from tarry.conversation.template import with_template
from tarry.data.text_file import TextFile
from tarry.settings import Settings

DEFAULT_FIELD = "text"


class ReadingSettings(Settings):
    text_field: str | tuple[str, ...] = DEFAULT_FIELD
    """The field or column that holds the text or the messages. Several are joined by line breaks."""
    encoding: str | None = None
    """The encoding, such as cp1252, of the files that are not UTF-8 and have no byte-order mark."""
    chat_template: str | None = None
    """A template for conversations, in place of the model's: plain, a .jinja file, or a model that has one."""
    scored_turns: Literal["assistant", "all"] = "assistant"
    """The turns of a conversation that the loss covers."""
    too_long: Literal["skip", "cut"] = "skip"
    """Whether a conversation that does not fit is left out, or loses its end. Either is reported."""
    read_trees: bool = False
    """Read .mrg and .conllu files as sentences with trees, and not as plain text. Plain modules do so by default."""

    @field_validator("text_field")
    @classmethod
    def _one_name_is_a_string(cls, value: str | tuple[str, ...]) -> str | tuple[str, ...]:
        if value == ():
            raise ValueError("it names no field")
        return value[0] if isinstance(value, tuple) and len(value) == 1 else value

    @field_validator("encoding", mode="before")
    @classmethod
    def _known_encoding(cls, value: Any) -> str | None:
        try:
            "a".encode(str(value or "utf-8"))
        except LookupError:
            raise ValueError("Python has no such text encoding; give one such as utf-8, cp1250 or shift_jis") from None
        return codecs.lookup(str(value)).name if value else None

    def template_identity(self, tokenizer: Tokenizer | None) -> dict[str, str]:
        """Returns a hash of the chat template, so that a resumed run notices an edit."""
        if self.chat_template is None or tokenizer is None:
            return {}
        return {"chat template": hashlib.sha256(template_source(tokenizer).encode()).hexdigest()[:16]}

    def with_chat_template(self, tokenizer: Tokenizer) -> Tokenizer:
        """The tokenizer, with the template that these settings name if they name one."""
        if self.chat_template is None:
            return tokenizer
        if self.chat_template == "plain":
            return with_template(tokenizer, PLAIN_TEMPLATE)
        path = Path(self.chat_template).expanduser()
        if (path.is_file() and not is_gguf(path)) or path.suffix == ".jinja":
            return with_template(tokenizer, "".join(TextFile(path, self.encoding).blocks()))
        return with_template(tokenizer, template_source(Tokenizer.load(self.chat_template)))
