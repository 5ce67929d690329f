"""Generate text from the base model, so that a retrofit needs no data."""

import json
import math
from pathlib import Path

from tarry.checkpoint.model import Model
from tarry.errors import TarryError
from tarry.files import atomic_write
from tarry.generation.text import stream
from tarry.progress import progress_bar

MAX_BATCH_SIZE = 48
# Thresholds that are calibrated at a higher temperature fall below the budget on human text, and at a lower exceed it.
TEMPERATURE = 0.85


def check_can_generate(model: Model, total_tokens: int, length: int) -> None:
    tokenizer = model.require_tokenizer()
    if not tokenizer.start_ids and tokenizer.end_id is None:
        raise TarryError("the tokenizer has no BOS or EOS token for generated text to start from; give --data")
    if total_tokens < 4 * length:
        raise TarryError(f"sample_tokens must be at least {4 * length}, which is four sequences; raise it")


def generate_sample(path: Path, model: Model, total_tokens: int, length: int, seed: int, progress: bool) -> None:
    """Sample documents of up to `length` tokens from an empty prompt, and write them to a JSON Lines file."""
    texts: list[str] = []
    tokens_done = 0
    with progress_bar("writing sample text", total_tokens, show=progress) as advance:
        while tokens_done < total_tokens:
            documents_left = math.ceil((total_tokens - tokens_done) / length)
            prompts = [""] * min(MAX_BATCH_SIZE, max(4, documents_left))
            generation = stream(model, prompts, temperature=TEMPERATURE, max_new_tokens=length, seed=seed + len(texts))
            for _ in generation:
                advance(min(total_tokens - 1, tokens_done + sum(map(len, generation.token_ids))), "")
            if not any(generation.texts):
                raise TarryError("the model generates only empty text; give text to fit on with --data")
            texts += generation.texts
            tokens_done += sum(map(len, generation.token_ids))
        advance(total_tokens, "")
    with atomic_write(path) as temporary:
        temporary.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
