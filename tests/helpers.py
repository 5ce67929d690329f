import json
import os
import socket
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, processors

import tarry
from tarry.data.tokenizing import byte_tokenizer
from tarry.training.trainer import Trainer

ROOT = Path(__file__).parent.parent
SMALL_RUN = {"width": 32, "ffn_width": 64, "context": 32, "steps": 8, "validation_tokens": 1024, "device": "cpu"}

ONE_SLIDES = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
GEMMA_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 900.0},
}
# For each, a config in which all that sets the family apart from Llama has an effect.
NEWER_FAMILIES = {
    "smollm3": {"no_rope_layers": [1, 0, 1], "use_sliding_window": True, "sliding_window": 7, "pad_token_id": 0},
    "phi3": {"sliding_window": 7, "pad_token_id": 0},
    "olmo2": {},
    "granite": {
        "embedding_multiplier": 3,
        "logits_scaling": 3,
        "residual_multiplier": 0.3,
        "attention_multiplier": 0.1,
    },
    "gemma3_text": ONE_SLIDES | {"head_dim": 12, "query_pre_attn_scalar": 20, "rope_parameters": GEMMA_ROPE},
    "gemma2": {"head_dim": 12, "query_pre_attn_scalar": 20, "sliding_window": 7}
    | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "ministral": ONE_SLIDES | {"head_dim": 8},
}
EXPERTS = {"num_experts_per_tok": 3, "intermediate_size": 24}
# The same for the families that do not export.
ADAPTIVE_FAMILIES = {
    "granitemoe": NEWER_FAMILIES["granite"] | EXPERTS | {"num_local_experts": 6},
    "granitemoeshared": EXPERTS | {"num_local_experts": 6, "shared_intermediate_size": 40},
    "olmoe": EXPERTS | {"num_experts": 6, "eos_token_id": 2},
    "qwen3_moe": EXPERTS | {"num_experts": 6, "moe_intermediate_size": 16, "mlp_only_layers": [0], "head_dim": 12},
    "qwen3_5_text": {
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 12,
        "linear_value_head_dim": 12,
    },
    "lfm2": {"full_attn_idxs": [1], "block_multiple_of": 20},
    "gemma4_text": {
        "num_hidden_layers": 5,
        "layer_types": [f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")],
        "sliding_window": 7,
        "head_dim": 8,
        "global_head_dim": 16,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": 300,
        "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 3.0,
    },
}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class CrashError(BaseException):
    """Stands for a kill: nothing catches it."""


def crash_at_step(monkeypatch, step, *arguments, **settings):
    def crashing(self, current_step, real=Trainer._step):
        if current_step == step:
            raise CrashError
        return real(self, current_step)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_step", crashing)
        with pytest.raises(CrashError):
            tarry.train(*arguments, **settings)


def as_flags(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def torchrun(processes, *arguments):
    """The command and its environment, with everything on the loopback interface."""
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", processes, *meeting, *arguments]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    return {"args": list(map(str, command)), "env": environment, "text": True}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def tiny_transformers_model(family, **config):
    """With weights large enough, biases and gains included, that a wrong one shows in the logits."""
    shape = {
        "vocab_size": 300,
        "hidden_size": 32,
        "intermediate_size": 72,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
    }
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **shape | config))
    with torch.no_grad():
        for weight in (*model.parameters(), *(x for name, x in model.named_buffers() if "layer_scalar" in name)):
            weight += 0.15 * torch.randn_like(weight)
    return model.eval()


def save_instruct_model(folder, family="llama", **config):
    """A tiny checkpoint with a token for each byte, 256 as the end of text, and ChatML's tokens as 257 and 258."""
    tiny_transformers_model(family, **{"eos_token_id": 258, "bos_token_id": None} | config).save_pretrained(folder)
    backend = byte_tokenizer().backend
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=CHATML
    )
    tokenizer.save_pretrained(folder)
    return folder


def chat(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def sentencepiece_like():
    """Like Llama 2's tokenizer: a BOS token, a space put before the text, and bytes for unknown characters."""
    specials, letters = ["<s>", "</s>"], ["▁", "t", "h", "e", "a", "▁t", "he", "▁the", "▁a", "▁▁"]
    names = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("▁", "▁")]
    backend = tokenizers.Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, merges, byte_fallback=True))
    backend.add_special_tokens(specials)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    config = b'{"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"}}'
    return tarry.Tokenizer({"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": config})


def only(name, tap):
    """A tap that is shown values only where they include this one."""
    return lambda site, layout, values: (tap(site, layout, values) or {}) if name in values else {}


def cached_tokens(cache):
    """For each site that has keys and values, how many each row holds."""
    keys = {key for key, slot in cache.named_slots() if slot.kv is not None}
    return {key[0]: [len(row.slots[key].kv) for row in cache.row_list] for key in keys}


WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Zürich"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}


def wait_until(condition):
    deadline = time.monotonic() + 60  # This only keeps a failure from hanging.
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def serving(model, **values):
    """A server on a free port of the loopback interface, with a `client` for it."""
    import openai

    from tarry.serving.server import Server, bind
    from tarry.serving.settings import ServerSettings

    settings = ServerSettings(name="tiny", port=0, **values)
    with bind(settings) as listener:
        server = Server(model, settings, listener)
        server.address = listener.getsockname()
        thread = threading.Thread(target=server.serve_until_stopped)
        thread.start()
        try:
            wait_until(lambda: server.started)
            http = openai.DefaultHttpxClient(trust_env=False)
            key = next(iter(settings.api_keys), "none")
            with openai.OpenAI(base_url=server.url, api_key=key, max_retries=0, http_client=http) as server.client:
                yield server
        finally:
            server.should_exit = True
            thread.join()
