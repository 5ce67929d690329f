import json

import pytest
import transformers
from helpers import sentencepiece_like

import tarry
from tarry.checkpoint.chat_template import chat_prompt
from tarry.generation.text import Generation

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def with_template(template):
    files = sentencepiece_like().files
    config = json.loads(files["tokenizer_config.json"]) | {"chat_template": template}
    return tarry.Tokenizer(files | {"tokenizer_config.json": json.dumps(config).encode()})


@pytest.mark.slow
def test_a_retrofitted_instruct_model_still_chats(from_hub, cli, corpus, tmp_path):
    from_hub(INSTRUCT)
    sizes = {"sequence_length": 64, "fit_tokens": 256, "calibration_tokens": 128, "validation_tokens": 64}
    tarry.retrofit(INSTRUCT, data=corpus, out=tmp_path, routed_layers=[13, 14, 15, 16, 17], **sizes)

    question, reference = "What is the capital of France?", transformers.AutoTokenizer.from_pretrained(tmp_path)
    for system in (None, "Be brief."):
        messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": question}]
        expected = reference.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert chat_prompt(tarry.Tokenizer.read(tmp_path), question, system) == expected
    printed = cli("generate", tmp_path, question, "--chat", "--budget", 0.95, "--temperature", 0, "--json")[1]
    (answer,) = json.loads(printed)["continuations"]
    assert ("Paris" in answer["text"], answer["ending"]) == (True, "end")


def test_a_template_that_writes_bos_gets_no_second_one(monkeypatch):
    template = "{{ bos_token }}{% generation %}{{ messages[0].content }}{% endgeneration %}"
    model = tarry.build(tokenizer=with_template([{"name": "default", "template": template}]))
    monkeypatch.setattr(Generation, "__init__", lambda self, model, prompts, *_: setattr(self, "prompts", prompts))
    assert tarry.stream(model, "the", chat=True).prompts == [model.tokenizer.encode("the")]


@pytest.mark.parametrize(
    ("template", "options", "cause"),
    [
        (None, {"chat": True}, "no chat template"),
        ("x", {"system": "Be brief."}, "system has no effect without chat"),
        ("{{ raise_exception('no system role') }}", {"chat": True}, "no system role"),
        ("{{ messages.__class__.__mro__ }}", {"chat": True}, "unsafe"),
    ],
)
def test_a_chat_that_cannot_work_is_refused(template, options, cause):
    with pytest.raises(tarry.TarryError, match=cause):
        tarry.generate(tarry.build(tokenizer=with_template(template)), "the", **options)
