"""Turning one row's tokens into text that is safe to show at once."""

import codecs
from collections.abc import Sequence


class Transcript:
    """Holds back half a character, and text that may turn out to begin a stop string."""

    def __init__(self, stop: Sequence[str]) -> None:
        self._stop = stop
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="ignore")  # bytes that form no character
        self._held = ""
        self.stopped = False

    def add(self, token: bytes) -> str:
        """The text that this token releases."""
        text = self._held + self._utf8.decode(token)
        if found := [text.index(stop) for stop in self._stop if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        doubtful = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stop))
        safe = next(doubtful, len(text))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        return self._held
