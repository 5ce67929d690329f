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


def write_gguf(model, folder, kind):
    """Writes the model as a GGUF file of type `kind`. It has no vocabulary, because the engine is given token ids."""
    shape, path = model.config.shape, folder / f"{kind}.gguf"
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
        ggml_type = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        writer.add_tensor(f"{name}.weight", gguf.quantize(weight.detach().numpy(), ggml_type), raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class LlamaEngine:
    def __init__(self, path, context, flash_attention):
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = context
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.flash_attn_type = int(flash_attention)
        self.context = llama_cpp.llama_init_from_model(self.model, settings)
        self.vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))

    def prefill(self, ids):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        return self._logits(self._feed(ids[0].tolist()))

    def decode(self, ids):
        for token in ids[0].tolist():
            logits = self._feed([token])
        return self._logits(logits)

    def _feed(self, ids):
        tokens = (llama_cpp.llama_token * len(ids))(*ids)
        if status := llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(tokens, len(ids))):
            raise SystemExit(f"llama.cpp failed with status {status}")
        return llama_cpp.llama_get_logits_ith(self.context, -1)

    def _logits(self, pointer):
        return torch.tensor(np.ctypeslib.as_array(pointer, (self.vocab_size,)))
