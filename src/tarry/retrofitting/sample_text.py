"""Text that a model writes itself, so that a retrofit needs no data."""

import json
from pathlib import Path

from tarry.checkpoint.model import Model
from tarry.errors import TarryError
from tarry.files import replacing
from tarry.generation.text import stream
from tarry.progress import progress_bar

ROWS_AT_ONCE = 48
TEMPERATURE = 0.85  # thresholds set on hotter text underspend on people's, and on cooler text they overspend


def check_can_write(model: Model, tokens: int, length: int) -> None:
    tokenizer = model.require_tokenizer()
    if not tokenizer.start_ids and tokenizer.end_id is None:
        raise TarryError("the tokenizer has no BOS or EOS token for the model's own text to start from; give --data")
    if tokens < 4 * length:
        raise TarryError(f"sample_tokens must be at least {4 * length}, which is four rows; raise it")


def write_sample(path: Path, model: Model, tokens: int, length: int, seed: int, progress: bool) -> None:
    """Documents of up to `length` tokens, each from nothing: a draw of what the model learned."""
    texts: list[str] = []
    done = 0
    with progress_bar("writing sample text", tokens, show=progress) as advance:
        while done < tokens:
            rows = min(ROWS_AT_ONCE, max(4, -(-(tokens - done) // length)))
            generation = stream(
                model, [""] * rows, temperature=TEMPERATURE, max_new_tokens=length, seed=seed + len(texts)
            )
            for _ in generation:
                advance(min(tokens - 1, done + sum(map(len, generation.token_ids))), "")
            if not any(generation.texts):
                raise TarryError("the model writes no text of its own; give it some with --data")
            texts += generation.texts
            done += sum(map(len, generation.token_ids))
        advance(tokens, "")
    with replacing(path) as partial:
        partial.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
