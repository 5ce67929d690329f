"""Runs a dense Tarry model of the Llama family in llama.cpp, for peers.py."""

import ctypes

import gguf
import llama_cpp
import numpy as np
import torch

BLOCK_NAMES = {
    "mixer_norm": "attn_norm",
    "mixer.query": "attn_q",
    "mixer.key": "attn_k",
    "mixer.value": "attn_v",
    "mixer.output": "attn_output",
    "ffn_norm": "ffn_norm",
    "ffn.gate": "ffn_gate",
    "ffn.up": "ffn_up",
    "ffn.output": "ffn_down",
}

_silence = llama_cpp.llama_log_callback(lambda level, text, data: None)
llama_cpp.llama_log_set(_silence, ctypes.c_void_p())
llama_cpp.llama_backend_init()


def write_gguf(model, path):
    """Writes the model as a float32 GGUF file. It has no vocabulary, because the engine is given token ids."""
    shape = model.config.shape
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape.vocab_size)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_block_count(shape.layers)
    writer.add_feed_forward_length(shape.ffn_width)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    writer.add_rope_dimension_count(shape.head_size)
    writer.add_rope_freq_base(shape.rope_theta)

    tensors = {"token_embd": model.embedding.weight, "output_norm": model.norm.weight}
    tensors |= {} if shape.tied else {"output": model.head.weight}
    for layer, block in enumerate(model.blocks):
        for module_name, gguf_name in BLOCK_NAMES.items():
            weight = block.get_submodule(module_name).weight
            # RoPE in llama.cpp pairs adjacent channels, whereas Tarry pairs the two halves of a head.
            if gguf_name in ("attn_q", "attn_k"):
                weight = weight.unflatten(0, (-1, 2, shape.head_size // 2)).transpose(1, 2).flatten(0, 2)
            tensors[f"blk.{layer}.{gguf_name}"] = weight
    for name, weight in tensors.items():
        writer.add_tensor(f"{name}.weight", weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize_gguf(source, target, kind):
    """Converts a file with llama.cpp's own quantizer, as its users do. `kind` is such as BF16, Q8_0 or Q4_0."""
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        raise SystemExit(f"llama.cpp could not quantize to {kind}")


class LlamaModel:
    def __init__(self, path):
        self.pointer = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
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

    def prefill(self, ids):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        self.position = 0
        self._feed(ids.tolist())
        return self._logits(len(ids))

    def decode(self, ids):
        for column in ids.T.tolist():
            self._feed([[token] for token in column])
        return self._logits(len(ids))

    def _feed(self, rows):
        batch, time = self.batch, len(rows[0])
        batch.n_tokens = len(rows) * time
        for index in range(batch.n_tokens):
            row, column = divmod(index, time)
            batch.token[index], batch.pos[index] = rows[row][column], self.position + column
            batch.n_seq_id[index], batch.seq_id[index][0], batch.logits[index] = 1, row, column == time - 1
        self.position += time
        if status := llama_cpp.llama_decode(self.context, batch):
            raise SystemExit(f"llama.cpp failed with status {status}")

    def _logits(self, rows):
        pointer = llama_cpp.llama_get_logits(self.context)
        return torch.tensor(np.ctypeslib.as_array(pointer, (rows, self.model.vocab_size)))
