"""Writes tests/checkpoint/gguf: random models as llama.cpp converts and quantizes them, beside its logits.

    pip install llama-cpp-python    # its source distribution has llama.cpp's in vendor/
    PYTHONPATH=tests:benchmarks:LLAMA_CPP:LLAMA_CPP/gguf-py python tests/checkpoint/store_gguf.py

The logits are those of llama.cpp's own dequantization, since it would also round the activations.
"""

import ctypes
import tempfile
from pathlib import Path

import torch
from checkpoint.test_huggingface import LLAMA3, YARN, edit_config
from helpers import ADAPTIVE_FAMILIES, CHATML, NEWER_FAMILIES, tiny_transformers_model
from safetensors.torch import save_file

from tarry.checkpoint.tokenizer import BYTE_ALPHABET

FOLDER = Path(__file__).with_name("gguf")
IDS = torch.arange(40)[None] * 37 % 257
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_key_value_heads": 1}
WIDE |= {"tie_word_embeddings": True}
PHI_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 3.0], "long_factor": [9.0] * 2, "partial_rotary_factor": 0.5}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
GEMMA = {"head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 7}
EXPERTS = {"intermediate_size": 32, "num_hidden_layers": 2}
GEMMA4_LAYERS = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
# The family, the type of the file, and the config, within what llama.cpp assumes of the family.
CASES = [
    *(("llama", kind, WIDE) for kind in ("Q4_K_M", "Q2_K", "IQ4_XS")),
    ("llama", "F16", {"rope_parameters": LLAMA3, "attention_bias": True}),
    ("mistral", "BF16", {"sliding_window": None}),
    ("qwen2", "Q4_0", {"rope_parameters": YARN}),
    ("qwen3", "Q4_1", {"head_dim": 16, "tie_word_embeddings": True}),
    ("smollm3", "Q5_0", {"num_hidden_layers": 4, "pad_token_id": 0}),
    ("phi3", "Q5_1", {"pad_token_id": 0, "original_max_position_embeddings": 512, "rope_parameters": PHI_ROPE}),
    ("olmo2", "IQ4_NL", {}),
    ("granite", "Q8_0", NEWER_FAMILIES["granite"]),
    ("gemma2", "Q4_0", NEWER_FAMILIES["gemma2"] | GEMMA),
    ("gemma3_text", "Q4_0", GEMMA | {"num_hidden_layers": 6}),
    ("gemma4_text", "Q4_0", ADAPTIVE_FAMILIES["gemma4_text"] | GEMMA4_LAYERS | {"hidden_size_per_layer_input": 32}),
    ("granitemoeshared", "Q4_0", ADAPTIVE_FAMILIES["granitemoeshared"] | EXPERTS | {"shared_intermediate_size": 32}),
    ("olmoe", "Q4_0", ADAPTIVE_FAMILIES["olmoe"] | EXPERTS | {"num_key_value_heads": 4}),
    (
        "qwen3_moe",
        "Q4_0",
        {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    (
        "qwen3_5_text",
        "Q4_0",
        ADAPTIVE_FAMILIES["qwen3_5_text"]
        | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
        | {"rope_parameters": QWEN_ROPE},
    ),
    ("lfm2", "Q4_0", {"full_attn_idxs": [1], "block_multiple_of": 32}),
    ("nanbeige", "Q4_0", {}),
]


def convert(folder, path):
    import gguf
    from conversion import get_model_class
    from conversion.base import ModelBase

    class Converter(get_model_class(ModelBase.load_hparams(folder, False)["architectures"][0])):
        model_arch = get_model_class(ModelBase.load_hparams(folder, False)["architectures"][0]).model_arch
        no_mtp = True

        def _create_vocab_sentencepiece(self):
            return [range(300)]

        def set_vocab(self):
            writer, tokens = self.gguf_writer, [*BYTE_ALPHABET, "he", "<|im_start|>", "<|im_end|>", "<|endoftext|>"]
            writer.add_tokenizer_model("gpt2"), writer.add_tokenizer_pre("smollm"), writer.add_token_merges(["h e"])
            writer.add_token_list(tokens + [f"[PAD{nth}]" for nth in range(260, 300)])
            writer.add_token_types([1] * 257 + [3] * 3 + [5] * 40)
            writer.add_eos_token_id(258), writer.add_chat_template(CHATML)

    (folder / "tokenizer.model").touch()
    Converter(folder, gguf.LlamaFileType.ALL_F32, path, eager=True, model_name="random").write()


def quantize(source, target, kind):
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = (
        llama_cpp.LLAMA_FTYPE_ALL_F32 if kind == "F32" else getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    )
    settings.allow_requantize = True
    assert not llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings))


def store(family, kind, config, folder):
    from llama_engine import LlamaEngine, LlamaModel

    model = tiny_transformers_model(family.replace("nanbeige", "llama"), **{"intermediate_size": 64} | config)
    with torch.no_grad():
        for weight in model.parameters():  # Wide layers would otherwise be chaotic.
            weight *= (32 / weight.shape[-1]) ** 0.5 if config is WIDE and weight.ndim == 2 else 1
    model.save_pretrained(folder)
    if family == "nanbeige":
        edit_config(folder, architectures=["NanbeigeForCausalLM"], num_loops=2)
    convert(folder, folder / "exact.gguf")
    quantize(folder / "exact.gguf", path := FOLDER / f"{family}-{kind}.gguf", kind)
    quantize(path, folder / "widened.gguf", "F32")
    logits = LlamaEngine(LlamaModel(folder / "widened.gguf"), 1, 256, False).prefill(IDS, every_token=True)
    return path.stem, logits[-4:].clone()


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    expected = {}
    for case in CASES:
        with tempfile.TemporaryDirectory() as temporary:
            expected.update([store(*case, Path(temporary))])
    save_file(expected, FOLDER / "logits.safetensors")
