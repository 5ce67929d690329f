"""Turns one sequence's tokens into text that can be shown at once."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """It holds back an incomplete UTF-8 character, and text that may turn out to begin a stop string."""

    def __init__(self, stop: Sequence[str]) -> None:
        self.stop = stop
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="ignore")  # Bytes that form no character are dropped.
        self._held = ""
        self.stopped = False

    def add(self, token: bytes) -> str:
        """Returns the text that this token makes final."""
        text = self._held + self._utf8.decode(token)
        if stops_at := [text.index(stop) for stop in self.stop if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(stops_at)]
        may_begin_stop = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self.stop))
        end = next(may_begin_stop, len(text))
        self._held = text[end:]
        return text[:end]

    def flush(self) -> str:
        """Returns the text that is still held back, when the sequence ends."""
        return self._held
