"""A folder's tokens and template mean what they mean to transformers."""

import json
import shutil

import pytest
import transformers
from helpers import chat, save_instruct_model, sentencepiece_like, write_records

import tarry
from tarry.checkpoint.chat_template import render

CLASS = {"tokenizer_class": "PreTrainedTokenizerFast"}
NOTE = {"content": "<note>", "special": True, "lstrip": True, "rstrip": False, "normalized": False}
MAP, CONFIG = "special_tokens_map.json", "tokenizer_config.json"
FOLDERS = {
    "a token only in the config": {CONFIG: CLASS | {"added_tokens_decoder": {"259": NOTE}}},
    "a role only in the config": {CONFIG: CLASS | {"eos_token": "<note>", "pad_token": "<pad>"}},
    "a role only in the map": {CONFIG: CLASS, MAP: {"eos_token": NOTE}},
    "the map overrides": {CONFIG: CLASS | {"eos_token": "<|im_end|>"}, MAP: {"eos_token": "<|endoftext|>"}},
    "the map is obsolete": {
        CONFIG: CLASS | {"eos_token": "<|im_end|>", "added_tokens_decoder": {}},
        MAP: {"eos_token": "<|endoftext|>"},
    },
    "listed tokens": {CONFIG: CLASS | {"additional_special_tokens": ["<pad>", "<note>"]}},
    "a role of the model's own": {CONFIG: CLASS | {"note_token": "<note>"}},
    "added_tokens.json": {CONFIG: CLASS, "added_tokens.json": {"<pad>": 260, "<note>": 259}},
    "the defaults of a class": {CONFIG: {"tokenizer_class": "GPT2Tokenizer"}},
}


@pytest.fixture
def folder(instruct, tmp_path):
    return shutil.copytree(instruct, tmp_path / "model")


@pytest.mark.parametrize("case", FOLDERS)
def test_special_tokens(folder, case):
    for name, content in FOLDERS[case].items():
        (folder / name).write_text(json.dumps(content))
    tarry.load(folder).save(folder.parent / "saved")
    tokenizer, reference = (
        tarry.Tokenizer.load(folder.parent / "saved"),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    text = "a <note>b<pad><|im_end|>"
    assert tokenizer.encode(text) == reference(text).input_ids
    assert tokenizer.decode(tokenizer.encode(text)) == reference.decode(
        reference(text).input_ids, skip_special_tokens=True
    )
    assert tokenizer.special_tokens == reference.special_tokens_map


def test_end_tokens_come_from_the_config_if_there_is_no_generation_config(tmp_path):
    save_instruct_model(tmp_path / "model", eos_token_id=[256, 7])
    (tmp_path / "model" / "generation_config.json").unlink()
    tarry.load(tmp_path / "model").save(tmp_path / "saved")
    assert tarry.load(tmp_path / "saved").tokenizer.stop_ids == {7, 256, 258}


def test_named_templates(folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text(
        "{{ tools[0].name }}{{ eos_token }}{{ bos_token is defined }}"
    )
    tarry.load(folder).save(folder.parent / "saved")
    tokenizer, reference = (
        tarry.Tokenizer.load(folder.parent / "saved"),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    for tools in (None, [{"name": "add"}]):
        assert render(tokenizer, chat("a"), tools=tools) == reference.apply_chat_template(
            chat("a"), tools=tools, tokenize=False
        )


@pytest.mark.parametrize("damage", [{"eos_token": 5}, {"chat_template": 5}, {"added_tokens_decoder": {"x": 1}}])
def test_a_damaged_config_gets_one_line(folder, damage):
    (folder / "chat_template.jinja").unlink()
    (folder / CONFIG).write_text(json.dumps(damage))
    with pytest.raises(tarry.TarryError, match="is damaged"):
        tarry.load(folder)


def test_a_token_beyond_the_embedding_is_refused_only_where_it_occurs(corpus, tmp_path):
    model = save_instruct_model(tmp_path / "model", vocab_size=258)
    settings = {"start_from": model, "steps": 1, "sequence_length": 16, "validation_tokens": 32}
    assert tarry.train(data=corpus, out=tmp_path / "a", **settings)["steps"] == 1
    beyond = write_records(tmp_path / "a.jsonl", [{"text": "word " * 20 + "<|im_end|>"}])
    with pytest.raises(tarry.TarryError, match=r"im_end.*258 is beyond"):
        tarry.train(data=beyond, out=tmp_path / "b", **settings)
    with pytest.raises(tarry.TarryError, match=r"im_end.*258 is beyond"):
        tarry.evaluate(tarry.load(model), beyond)


@pytest.mark.parametrize("options", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_llamas_tokenizer_marks_word_starts_by_its_config(folder, options):
    (folder / "tokenizer.json").write_bytes(sentencepiece_like().files["tokenizer.json"])
    (folder / CONFIG).write_text(json.dumps({"tokenizer_class": "LlamaTokenizer", **options}))
    tarry.load(folder).save(folder.parent / "saved")
    expected = transformers.AutoTokenizer.from_pretrained(folder)("the</s>the a").input_ids
    assert tarry.Tokenizer.load(folder.parent / "saved").encode("the</s>the a") == expected
