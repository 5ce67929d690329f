"""Runs a Tarry model in llama.cpp."""

import ctypes
import time

import llama_cpp
import numpy as np
import torch
from llama_files import write_gguf

import tarry
from tarry.engine.sampling import Sampler

_silence = llama_cpp.llama_log_callback(lambda level, text, data: None)
llama_cpp.llama_log_set(_silence, ctypes.c_void_p())
llama_cpp.llama_backend_init()


def gguf_file(name, folder, kind, importance=None):
    """Makes the file unless it is there. `importance` is a function that returns an importance matrix."""
    path = folder / f"{name.replace('/', '-')}-{kind}.gguf"
    if not path.exists():
        unfinished = path.with_suffix(".partial")
        if kind == "F32":
            write_gguf(tarry.load(name, weights="float32", device="cpu"), unfinished)
        else:
            quantize_gguf(gguf_file(name, folder, "F32"), unfinished, kind, importance() if importance else {})
        unfinished.rename(path)
    return path


def let_threads_sleep():
    time.sleep(0.03)  # Each library's idle threads spin for a while, on the cores that the next one needs.


def quantize_gguf(source, target, kind, importance):
    """Converts a file with llama.cpp's own quantizer, as its users do. `kind` is such as BF16, Q8_0 or Q4_0."""
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if importance:  # An empty entry ends the array.
        floats = ctypes.POINTER(ctypes.c_float)
        entries = [(name.encode(), ctypes.cast(x.data_ptr(), floats), len(x)) for name, x in importance.items()]
        settings.imatrix = (llama_cpp.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        raise SystemExit(f"llama.cpp could not quantize to {kind}")


class LlamaModel:
    def __init__(self, path, mapped=True):
        """If it is mapped, the weights that llama.cpp repacks are resident twice."""
        settings = llama_cpp.llama_model_default_params()
        if not mapped:
            settings.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        self.pointer = llama_cpp.llama_model_load_from_file(bytes(path), settings)
        self.vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.pointer))

    def __del__(self):
        llama_cpp.llama_model_free(self.pointer)


class LlamaEngine:
    """Runs `rows` sequences of up to `context` tokens."""

    def __init__(self, model, rows, context, flash_attention):
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = rows * context
        settings.n_seq_max = rows
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.flash_attn_type = int(flash_attention)
        self.model, self.context = model, llama_cpp.llama_init_from_model(model.pointer, settings)
        self.batch, self.position = llama_cpp.llama_batch_init(rows * context, 0, 1), 0

    def __del__(self):
        llama_cpp.llama_batch_free(self.batch)
        llama_cpp.llama_free(self.context)

    def prefill(self, ids, every_token=False):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        self.position = 0
        self._feed(ids.tolist(), every_token)
        return self._logits(ids.numel() if every_token else len(ids))

    def decode(self, ids):
        for column in ids.T.tolist():
            self._feed([[token] for token in column])
        return self._logits(len(ids))

    def feed_at(self, position, ids, every_token=True):
        """Forgets the one row's tokens from this position on, and feeds these there."""
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), 0, position, -1)
        self.position = position
        self._feed([ids], every_token)
        return self._logits(len(ids) if every_token else 1)

    def run(self, tokens):
        """Each token is its id, its row, its position, and whether its logits are needed."""
        batch = self.batch
        batch.n_tokens = len(tokens)
        for index, values in enumerate(tokens):
            batch.token[index], batch.seq_id[index][0], batch.pos[index], batch.logits[index] = values
            batch.n_seq_id[index] = 1
        if status := llama_cpp.llama_decode(self.context, batch):
            raise SystemExit(f"llama.cpp failed with status {status}")

    def _feed(self, rows, every_token=False):
        self.run(
            [
                (token, row, self.position + column, every_token or column == len(ids) - 1)
                for row, ids in enumerate(rows)
                for column, token in enumerate(ids)
            ]
        )
        self.position += len(rows[0])

    def _logits(self, rows):
        pointer = llama_cpp.llama_get_logits(self.context)
        return torch.tensor(np.ctypeslib.as_array(pointer, (rows, self.model.vocab_size)))


def continuous_batching(model, requests, rows, flash_attention):
    """Decodes (ids, new tokens) pairs greedily. As in llama.cpp's server, prompts share a call with decoding rows."""
    engine = LlamaEngine(model, rows, max(len(ids) + count for ids, count in requests), flash_attention)
    waiting, running = requests[::-1], {}  # by row: the ids to feed, their position, and the tokens still to come
    while waiting or running:
        for row in range(rows):
            if waiting and row not in running:
                llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(engine.context), row, -1, -1)
                ids, count = waiting.pop()
                running[row] = ids, 0, count
        running = dict(sorted(running.items()))
        engine.run(
            [
                (token, row, position + column, column == len(ids) - 1)
                for row, (ids, position, _) in running.items()
                for column, token in enumerate(ids)
            ]
        )
        chosen = zip(running.items(), engine._logits(len(running)).numpy().argmax(1).tolist(), strict=True)
        running = {row: ([token], at + len(ids), left - 1) for (row, (ids, at, left)), token in chosen if left > 1}


def llama_generation(model, drafter, prompt, sampling, draft=None):
    """Yields the number of new tokens after each pass. `draft` is the longest draft, and the least probability.

    It drafts as llama.cpp's server does: the drafter's likeliest tokens, for as long as they have that probability
    among its top ten. They stand for as long as the model draws them.
    """
    (longest, least), ids, read = draft or (0, 0), list(prompt), 0
    sampler = Sampler(sampling, prompt, [0], model.model.vocab_size)

    def draw(logits):
        ids.append(sampler.next_token(logits[None].numpy(), lambda row, draw: draw(row)))

    draw(model.feed_at(0, prompt, every_token=False)[0])
    while True:
        yield len(ids) - len(prompt)
        guesses, unread = [], ids[read:]
        while len(guesses) < longest:
            top = drafter.feed_at(read, unread, every_token=False)[0].topk(10)
            read, unread = read + len(unread), [int(top.indices[0])]
            guesses += unread
            if top.values.softmax(0)[0] < least:
                break
        for logits, guess in zip(model.feed_at(len(ids) - 1, [ids[-1], *guesses]), [*guesses, None], strict=True):
            draw(logits)
            if ids[-1] != guess:
                break
        read = min(read, len(ids) - 1)
