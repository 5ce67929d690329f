"""Writes a Tarry model of the Llama, OLMo 2, Granite or Qwen3.5 family for llama.cpp."""

import re
from collections import Counter, defaultdict
from contextlib import ExitStack
from functools import partial

import gguf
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
    "ffn.router": "ffn_gate_inp",
    "ffn.experts.gate": "ffn_gate_exps",
    "ffn.experts.up": "ffn_up_exps",
    "ffn.experts.output": "ffn_down_exps",
    "mixer.query_norm": "attn_q_norm",
    "mixer.key_norm": "attn_k_norm",
    "mixer_output_norm": "post_attention_norm",
    "ffn_output_norm": "post_ffw_norm",
}


def architecture_of(model):
    settings, shape = model.config.settings, model.config.shape
    if "deltanet" in settings:
        return "qwen35"
    if shape.residual_scale != 1:
        return "granitemoe" if "gated-moe" in settings else "granite"
    return "llama" if shape.norms == "pre" else "olmo2"


def gguf_name(layer, module):
    """All of a layer's experts have one."""
    return f"blk.{layer}.{BLOCK_NAMES[re.sub(r'[.][0-9]+', '', module)]}.weight"


def write_gguf(model, path):
    """Writes the model as a float32 GGUF file. It has no vocabulary, because the engine is given token ids."""
    shape, architecture = model.config.shape, architecture_of(model)
    writer = gguf.GGUFWriter(path, architecture)
    _describe(writer, model, architecture)
    tensors = {"token_embd.weight": model.embedding.weight, "output_norm.weight": model.norm.weight}
    tensors |= {} if shape.tied else {"output.weight": model.head.weight}
    for layer, block in enumerate(model.blocks):
        is_recurrent, members = hasattr(block.mixer, "decay"), defaultdict(list)
        for name, weight in block.named_parameters():
            # RoPE in llama.cpp pairs these families' adjacent channels, whereas Tarry pairs the two halves of a head.
            if architecture not in ("olmo2", "qwen35") and name in ("mixer.query.weight", "mixer.key.weight"):
                weight = weight.unflatten(0, (-1, 2, shape.head_size // 2)).transpose(1, 2).flatten(0, 2)
            if not (is_recurrent and name.startswith("mixer.")):
                members[gguf_name(layer, name.removesuffix(".weight"))].append(weight)
        tensors |= {name: torch.stack(x) if "_exps" in name else x[0] for name, x in members.items()}
        tensors |= {f"blk.{layer}.{name}": x for name, x in _delta_tensors(block.mixer).items()} if is_recurrent else {}
    for name, weight in tensors.items():
        name = name.replace("ffn_norm", "post_attention_norm") if architecture == "qwen35" else name
        writer.add_tensor(name, weight.detach().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe(writer, model, architecture):
    shape, settings = model.config.shape, model.config.settings
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape.vocab_size)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_block_count(shape.layers)
    writer.add_feed_forward_length(shape.ffn_width)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    writer.add_rope_dimension_count(shape.rotated_size)
    writer.add_rope_freq_base(shape.rope_theta)
    if architecture.startswith("granite"):
        writer.add_attention_scale(shape.attention_scale)
        writer.add_embedding_scale(shape.embedding_scale)
        writer.add_residual_scale(shape.residual_scale)
        writer.add_logit_scale(1 / shape.logit_scale)
    if experts := settings.get("gated-moe"):
        writer.add_expert_count(experts.experts)
        writer.add_expert_used_count(experts.active_experts)
    if delta := settings.get("deltanet"):
        assert delta.key_heads == delta.state_heads, "llama.cpp would order the value heads differently"
        writer.add_ssm_conv_kernel(delta.convolution)
        writer.add_ssm_state_size(delta.state_size)
        writer.add_ssm_group_count(delta.key_heads)
        writer.add_ssm_time_step_rank(delta.state_heads)
        writer.add_ssm_inner_size(delta.state_size * delta.state_heads)
        writer.add_rope_dimension_sections([11, 11, 10, 0])


def _delta_tensors(mixer):
    return {
        "attn_qkv.weight": torch.cat([mixer.query.weight, mixer.key.weight, mixer.value.weight]),
        "attn_gate.weight": mixer.gate.weight,
        "ssm_conv1d.weight": torch.cat([each.taps.T for each in mixer.convolutions.values()]),
        "ssm_beta.weight": mixer.strength.weight,
        "ssm_alpha.weight": mixer.step.weight,
        "ssm_a": -mixer.decay.log_rate.exp(),
        "ssm_dt.bias": mixer.decay.step_bias,
        "ssm_norm.weight": mixer.head_norm.weight,
        "ssm_out.weight": mixer.output.weight,
    }


def importance_matrix(model, rows):
    """What llama.cpp's own tool measures: the mean square of each input of each matrix, on rows of ids."""
    squares, counts, members = {}, Counter(), defaultdict(list)

    def add(module, _, inputs):
        squares[module] = squares.get(module, 0) + inputs[0].square().sum(0)
        counts[module] += len(inputs[0])

    with ExitStack() as hooks:
        for layer, block in enumerate(model.blocks):
            for name, module in block.named_modules():
                if isinstance(module, torch.nn.Linear):
                    members[gguf_name(layer, name)].append(module)
                    hooks.enter_context(module.register_forward_pre_hook(partial(add, module)))
        for row in rows:
            model(row[None], budget=1, logits="none")

    def mean(module):  # As in that tool, an expert that no token reached has ones.
        return squares[module] / counts[module] if counts[module] else torch.ones(module.in_features)

    return {name: torch.cat(list(map(mean, modules))) for name, modules in members.items()}
