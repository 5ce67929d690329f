import copy

import pytest
import torch
import transformers
from helpers import ROOT, contents, tiny_transformers_model
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import tarry
import tarry.hf
from tarry.checkpoint.networks import NETWORKS

SAMPLES = sorted(x for x in (ROOT / "tests/checkpoint/released/format-1/models").iterdir() if x.name not in NETWORKS)
PROMPTS = ["The cat sees ", "Zoë"]
GREEDY = {"max_new_tokens": 12, "do_sample": False}


@pytest.fixture
def model(run):
    return AutoModelForCausalLM.from_pretrained(run)


@pytest.fixture
def tokenizer(run):
    return AutoTokenizer.from_pretrained(run, pad_token="<|endoftext|>", padding_side="left")


@pytest.mark.parametrize("folder", SAMPLES, ids=lambda path: path.name)
def test_every_method_loads_and_generates_alike_with_a_cache_padding_or_neither(folder):
    expected = load_file(folder / "expected.safetensors")
    model, ids = AutoModelForCausalLM.from_pretrained(folder, budget=expected["budget"].item()), expected["ids"]
    with torch.no_grad():
        assert_close(model(ids).logits, expected["logits"])
    options = GREEDY | {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    # Without a cache, a prompt cannot be read at another budget than the new tokens.
    alone = model.generate(ids[:, 4:], use_cache=not model.tarry.depth.routes_prompts, **options)
    mask = torch.arange(16) >= torch.tensor([[0], [4]])
    padded = model.generate(ids.repeat(2, 1), attention_mask=mask.long(), pad_token_id=0, **options)
    assert padded.cache.get_seq_length() == 20
    assert_close(torch.stack(padded.logits)[:, 1], torch.stack(alone.logits)[:, 0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("budget", [None, 0.6, 1])
def test_generate_and_pipeline_give_tarrys_own_text(run, model, tokenizer, trained, budget):
    expected = tarry.generate(trained, PROMPTS, max_new_tokens=12, temperature=0, budget=budget)
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    ids = model.generate(**inputs, budget=budget, **GREEDY)[:, inputs.input_ids.shape[1] :]
    assert [text.strip("\ufffd") for text in tokenizer.batch_decode(ids)] == expected
    pipeline = transformers.pipeline("text-generation", str(run), device="cpu", model_kwargs={"budget": budget})
    assert pipeline.model.config.budget == budget
    assert pipeline(PROMPTS[0], return_full_text=False, **GREEDY)[0]["generated_text"].strip("\ufffd") == expected[0]


def test_the_budget_of_a_call_overrides_that_of_the_config(model, tokenizer):
    ids, spent = tokenizer("The cat sees rain. A dog likes tea.", return_tensors="pt").input_ids, []
    model.register_forward_hook(lambda module, inputs, output: spent.append(output.cost.budget))
    model.config.budget = 0.6
    model(ids)
    model.generate(ids, budget=1, max_new_tokens=1)
    transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")(
        "The", budget=1, max_new_tokens=1
    )
    assert spent[0] < 0.8 < 1 <= spent[1] == spent[2]
    with pytest.raises(tarry.TarryError, match="out of reach"):
        model.generate(ids, budget=0.1, max_new_tokens=1)


def test_sampling_beams_a_streamer_and_continuing_from_a_cache(model, tokenizer):
    ids = tokenizer("The ", return_tensors="pt").input_ids

    def with_and_without_cache(**options):
        results = []
        for use_cache in (True, False):
            torch.manual_seed(0)
            results.append(model.generate(ids, max_new_tokens=12, use_cache=use_cache, **options).tolist())
        assert results[0] == results[1]
        return results[0]

    assert len(set(map(tuple, with_and_without_cache(do_sample=True, top_p=0.95, num_return_sequences=4)))) > 1
    assert len(with_and_without_cache(num_beams=3, num_return_sequences=3)) == 3
    streamer = transformers.TextIteratorStreamer(tokenizer)
    first = model.generate(ids, streamer=streamer, return_dict_in_generate=True, **GREEDY)
    assert "".join(streamer) == tokenizer.decode(first.sequences[0])
    longer = model.generate(first.sequences, cache=first.cache, **GREEDY)
    assert longer.equal(model.generate(ids, **GREEDY | {"max_new_tokens": 24}))


def test_the_loss_is_that_of_transformers(tmp_path):
    reference = tiny_transformers_model("llama")
    reference.save_pretrained(tmp_path)
    ids, mask = torch.randint(300, (2, 9)), (torch.arange(9) < torch.tensor([[9], [5]])).long()
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    model = tarry.hf.TarryForCausalLM.from_pretrained(tmp_path)
    for more in ({}, {"num_items_in_batch": torch.tensor(40)}, {"shift_labels": inputs["labels"]}):
        assert_close(model(**inputs, **more).loss, reference(**inputs, **more).loss)
    kept = {"logits_to_keep": torch.tensor([[0, 2], [1, 3]])}
    assert_close(model(ids, **kept).logits, reference(ids, **kept).logits, atol=1e-4, rtol=1e-4)


def test_a_call_follows_the_config(run, model):
    ids = torch.arange(10)[None]
    first = model(ids[:, :8], position_ids=5 + ids[:, :8])
    assert_close(model(ids[:, 8:], cache=first.cache, position_ids=5 + ids[:, 8:]).logits, model(ids).logits[:, 8:])
    weight = model.tarry.blocks[0].mixer.key.weight
    assert_close(*(torch.autograd.grad(model(ids, use_cache=use).logits.std(), weight) for use in (None, False)))
    assert model.train()(ids).cache is None
    assert len(AutoModelForCausalLM.from_pretrained(run, return_dict=False, use_cache=False)(ids)) == 2


def trainer_for(model, tokenizer, corpus, folder, **options):
    examples = [tokenizer(line[:40]) for line in corpus.read_text("utf-8").splitlines()[:64]]
    options = {"max_steps": 8, "learning_rate": 0.01, "per_device_train_batch_size": 4, "use_cpu": True} | options
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(folder, report_to="none", disable_tqdm=True, save_steps=4, **options),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        examples,
        examples[:8],
        processing_class=tokenizer,
    )


def test_trainer_learns_advances_schedules_calibrates_and_resumes(trained, tokenizer, corpus, tmp_path):
    settings = {"width": 32, "ffn_width": 64, "tied": True, "beta_warmup": 1, "control_warmup": 0}
    tarry.build("sdt+eve", tokenizer=trained.tokenizer, **settings).save(tmp_path / "start")
    options = {
        "gradient_accumulation_steps": 2,
        "activation_checkpointing": True,
        "eval_strategy": "steps",
        "eval_steps": 4,
    }
    for name, checkpoint in (("whole", None), ("resumed", str(tmp_path / "whole" / "checkpoint-4"))):
        trainer = trainer_for(
            AutoModelForCausalLM.from_pretrained(tmp_path / "start"), tokenizer, corpus, tmp_path / name, **options
        )
        trainer.train(resume_from_checkpoint=checkpoint)
        trainer.save_model(tmp_path / f"{name} saved")
    start, whole, resumed = (
        tarry.load(tmp_path / name).state_dict() for name in ("start", "whole saved", "resumed saved")
    )
    assert_close(resumed, whole)
    assert trainer.model.tarry.activation_checkpointing
    assert trainer.evaluate()["eval_loss"] < 4.5
    assert whole["depth.dial.calibrated"]
    assert whole["depth.routes.1.gate.betas"].min() == 100
    assert whole["blocks.0.ffn.controllers.energy"].min() > 0
    router = "depth.routes.1.causal_router.output.bias"  # Only an auxiliary loss trains this.
    assert not whole[router].equal(start[router])


def test_after_trainer_thresholds_are_fresh_and_generation_is_causal(trained, tokenizer, corpus, tmp_path):
    base = tarry.build("predictive", tokenizer=trained.tokenizer, width=32, ffn_width=64)
    tarry.calibrate(base, ids := tokenizer("The cat sees rain. " * 3, return_tensors="pt").input_ids)
    model, before = tarry.hf.TarryForCausalLM.wrap(base, budget=0.8), base.depth.dial.table.clone()
    trainer_for(model, tokenizer, corpus, tmp_path, max_steps=3).train()
    assert not base.depth.dial.table.equal(before)
    options = GREEDY | {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    assert_close(*(model.train().generate(ids, use_cache=use, **options).logits for use in (False, True)))


def test_other_models_still_train(tokenizer, corpus, tmp_path):
    assert (
        trainer_for(tiny_transformers_model("llama"), tokenizer, corpus, tmp_path, max_steps=1).train().global_step == 1
    )


@pytest.mark.parametrize("tokenizer_first", [False, True])
def test_saving_keeps_the_budget_and_the_tokenizer(run, tokenizer, tmp_path, tokenizer_first):
    model = copy.deepcopy(AutoModelForCausalLM.from_pretrained(run, budget=0.9, dtype=torch.bfloat16))
    order = [tokenizer, model] if tokenizer_first else [model, tokenizer]
    for component in order * 2:
        component.save_pretrained(tmp_path)
    assert tarry.load(tmp_path).default_budget == 0.9 != model.tarry.default_budget
    assert model.config.eos_token_id == 256
    assert AutoTokenizer.from_pretrained(tmp_path).pad_token == "<|endoftext|>"
    assert AutoModelForCausalLM.from_pretrained(tmp_path).generation_config.eos_token_id == [256]
    assert len(contents(tmp_path)["model.safetensors"]) < 0.7 * len(contents(run)["model.safetensors"])


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda model, ids: model(inputs_embeds=torch.zeros(1, 3, 32)), "inputs_embeds"),
        (lambda model, ids: model(ids, output_attentions=True), "output_attentions"),
        (lambda model, ids: model(ids, position_ids=torch.tensor([[0, 1, 0]])), "packed rows"),
        (lambda model, ids: model(ids, cache=transformers.DynamicCache()), "DynamicCache"),
        (lambda model, ids: model.generate(ids, cache_implementation="static", **GREEDY), "static cache"),
        (lambda model, ids: model.generate(ids, prompt_lookup_num_tokens=2, **GREEDY), "assisted decoding"),
        (lambda model, ids: model.generate(ids, assistant_model=copy.deepcopy(model), **GREEDY), "assisted decoding"),
        (lambda model, ids: AutoModelForCausalLM.from_pretrained(model.name_or_path, hidden_size=8), "only mirrors"),
        (lambda model, ids: model(ids, budgte=0.7), "budgte"),
        (lambda model, ids: model(ids, is_causal=False), "is_causal"),
        (lambda model, ids: model(ids, seq_idx=torch.tensor([[0, 0, 1]])), "packed rows"),
        (lambda model, ids: model(ids[:, -1:], torch.ones_like(ids)), "without a cache"),
        (lambda model, ids: model(ids[:, :1], torch.tensor([[0, 1, 1, 1]]), cache=model(ids).cache), "hides cached"),
        (lambda model, ids: model(ids, position_ids=ids - 1, cache=model(ids).cache), "continue the cache"),
        (lambda model, ids: model.generate(ids, cache_implementation="paged"), "paged"),
        (lambda model, ids: model.generate(ids, guidance_scale=2.0, budget=0.8), "guidance_scale"),
        (lambda model, ids: model.generate(ids, transformers.GenerationConfig(budget=0.8)), "generation config"),
        (lambda model, ids: model.save_pretrained("unused", variant="x"), "variant"),
        (lambda model, ids: model.save_pretrained("unused", state_dict={}), "another state_dict"),
        (lambda model, ids: model.resize_token_embeddings(300), "resizing"),
        (lambda model, ids: model.from_pretrained(model.name_or_path, device_map={"a": 0, "b": 1}), "one device"),
        (lambda model, ids: model.from_pretrained(model.name_or_path, quantization_config={}), "weights='int8'"),
        (lambda model, ids: model.from_pretrained(model.name_or_path, budget=0.1), "out of reach"),
    ],
)
def test_what_cannot_work_is_refused(model, attempt, cause):
    with pytest.raises(tarry.TarryError, match=cause):
        attempt(model, torch.tensor([[1, 2, 3]]))


@torch.no_grad()
def test_a_call_that_fails_in_its_loss_leaves_the_cache(trained):
    model, ids = tarry.hf.TarryForCausalLM.wrap(trained), torch.arange(10)[None]
    cache = model(ids[:, :8], use_cache=True).cache
    with pytest.raises(ValueError, match="batch_size"):
        model(ids[:, 8:], past_key_values=cache, labels=ids)
    torch.testing.assert_close(model(ids[:, 8:], past_key_values=cache).logits, model(ids).logits[:, 8:])
