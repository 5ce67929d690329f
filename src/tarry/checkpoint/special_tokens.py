"""A tokenizer's added and special tokens, gathered from its config files by the rules of transformers."""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# What a class of transformers assumes where the files are silent.
CLASS_DEFAULTS = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GemmaTokenizer": {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>"},
}


def merged_config(config: dict[str, Any], special_tokens_map: Mapping[str, Any]) -> dict[str, Any]:
    """special_tokens_map.json overrides an older tokenizer_config.json, and a newer one makes it obsolete."""
    defaults = CLASS_DEFAULTS.get(str(config.get("tokenizer_class")).removesuffix("Fast"), {})
    return {**defaults, **config, **({} if "added_tokens_decoder" in config else special_tokens_map)}


def named_tokens(config: Mapping[str, Any]) -> dict[str, AddedToken]:
    """The special tokens that have a role, such as `eos_token`."""
    extra = config.get("extra_special_tokens")
    others = {key: value for key, value in config.items() if key.endswith("_token") and isinstance(value, str | dict)}
    named = {role: config.get(role) for role in ROLES} | others | (extra if isinstance(extra, dict) else {})
    return {role: _token(value, special=True) for role, value in named.items() if value}


def add_missing_tokens(backend: Tokenizer, config: Mapping[str, Any], added_tokens_file: Mapping[str, int]) -> None:
    """Adds the tokens that tokenizer.json lacks, in the order that gives them the ids that transformers does."""
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    listed = [_token(value, special=True) for value in extra] if isinstance(extra, list) else []
    special = {token.content: token for token in [*named_tokens(config).values(), *listed]}
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    if "added_tokens_decoder" in config:
        by_id = {int(index): _token(value) for index, value in config["added_tokens_decoder"].items()}
    else:
        unlisted = {index: name for name, index in added_tokens_file.items() if name not in present}
        by_id = {index: _token(name, special=name in special) for index, name in unlisted.items()}
    tokens = {by_id[index].content: by_id[index] for index in sorted(by_id)}
    tokens |= {name: token for name, token in special.items() if name not in present and name not in tokens}
    backend.add_tokens(list(tokens.values()))


def _token(value: str | Mapping[str, Any], **flags: bool) -> AddedToken:
    if isinstance(value, str):
        return AddedToken(value, **flags)
    if not isinstance(value, Mapping) or not isinstance(value.get("content"), str):
        raise ValueError(f"a token is {value!r}, and not text")
    return AddedToken(value["content"], **{name: value[name] for name in FLAGS if name in value} | flags)
