"""Fine-tunes LoRA adapters on generated conversations that turn an order into JSON.

    pip install peft
    python benchmarks/lora.py learn peft large --out runs/x

learn  the time of `tarry train --lora`, and held-out accuracy before and after
peft   the same training with transformers and PEFT: time, peak memory and held-out loss, beside Tarry's
large  the peak memory of a few steps on SmolLM2-1.7B, with conversations of about 500 tokens

Each run is a separate process, timed from start to end. Time only on an idle machine.
"""

import argparse
import json
import random
from itertools import chain
from pathlib import Path

from common import cached_json, print_header, print_row, timed_command

STEPS, BATCH_SIZE, RANK, ALPHA, RATE = 50, 8, 8, 16, 1e-3
ITEMS = [
    "mug",
    "lamp",
    "chair",
    "kettle",
    "blanket",
    "notebook",
    "pillow",
    "basket",
    "candle",
    "clock",
    "towel",
    "plate",
]
COLOURS = ["red", "blue", "green", "black", "white", "yellow", "grey", "orange"]
CITIES = ["Oslo", "Lima", "Cairo", "Dublin", "Madrid", "Seoul", "Vienna", "Nairobi", "Boston", "Perth"]
NUMBERS = ["two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
ORDERS = [
    "Send {count} {colour} {item}s to {city}.",
    "Our office in {city} needs {item}s, {count} of them, in {colour}.",
    "I'd like {count} {item}s. They should be {colour}, and go to {city}.",
    "Could you ship some {colour} {item}s to {city}? We need {count}.",
]
REMARKS = ["Thanks in advance.", "The last delivery was a week late.", "Please put the invoice in the box.", "No rush."]


def conversation(generator):
    order = {"item": generator.choice(ITEMS), "colour": generator.choice(COLOURS)}
    order |= {"count": generator.randrange(2, 13), "city": generator.choice(CITIES)}
    sentence = generator.choice(ORDERS).format(**order | {"count": NUMBERS[order["count"] - 2]})
    message = " ".join([sentence, *generator.sample(REMARKS, generator.randrange(4))])
    prompt = f"Write this order as JSON with item, colour, count and city.\n{message}"
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": json.dumps(order)}]


def write_data(out):
    """No order is in both the 500 conversations to train on and the 100 to test on."""
    generator, by_answer = random.Random(0), {}
    while len(by_answer) < 600:
        messages = conversation(generator)
        by_answer[messages[1]["content"]] = messages
    every = list(by_answer.values())
    long = [list(chain(*every[start : start + 6])) for start in range(0, 240, 6)]
    for name, conversations in (("train", every[:500]), ("test", every[500:]), ("long", long)):
        (out / f"{name}.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in conversations))


def read_conversations(path):
    return [json.loads(line)["messages"] for line in path.read_text().splitlines()]


def score(source, out):
    """The held-out loss, and the share of greedy answers whose first JSON object has exactly the right values."""
    import tarry

    model, conversations = tarry.load(source, device="cpu"), read_conversations(out / "test.jsonl")
    prompts = [asked["content"] for asked, _ in conversations]
    answers, correct = tarry.generate(model, prompts, chat=True, temperature=0, max_new_tokens=48), 0
    for answer, (_, expected) in zip(answers, conversations, strict=True):
        try:
            correct += json.JSONDecoder().raw_decode(answer, answer.index("{"))[0] == json.loads(expected["content"])
        except ValueError:
            continue
    return {"loss": tarry.evaluate(model, out / "test.jsonl").loss, "accuracy": correct / len(answers)}


def timed_run(arguments, name, command, **options):
    def run():
        if (arguments.out / name).exists():
            raise SystemExit(f"only a whole run can be timed; remove {arguments.out / name}")
        return timed_command(command, **options)

    return cached_json(arguments.out / f"{name}-cost.json", run)


def tarry_command(model, data, out, steps, *settings):
    assignments = (word for setting in (f"batch_size={BATCH_SIZE}", *settings) for word in ("--set", setting))
    return ["train", "--from", model, "--lora", "--data", data, "--out", out, "--steps", steps, *assignments]


def train_with_tarry(arguments):
    settings = f"lora_rank={RANK}", f"lora_alpha={ALPHA}", f"learning_rate={RATE}"
    command = tarry_command(arguments.model, arguments.out / "train.jsonl", arguments.out / "tarry", STEPS, *settings)
    return timed_run(arguments, "tarry", command)


def train_with_peft(arguments):
    """The same adapters, batch size, optimiser, schedule and scored tokens, with each batch padded to its longest."""
    import peft
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM")
    model, examples = peft.get_peft_model(model, config), []
    for messages in read_conversations(arguments.out / "train.jsonl"):
        prompt = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"])
        ids = tokenizer.apply_chat_template(messages)["input_ids"][:-1]  # A line break follows the end of the turn.
        examples.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    settings = transformers.TrainingArguments(
        arguments.out / "peft",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=RATE,
        adam_beta2=0.95,
        weight_decay=0.01,
        warmup_steps=1,
        lr_scheduler_type="warmup_stable_decay",
        lr_scheduler_kwargs={"num_decay_steps": STEPS // 2, "decay_type": "linear"},
        save_strategy="no",
        use_cpu=True,
    )
    transformers.Trainer(model, settings, transformers.DataCollatorForSeq2Seq(tokenizer), examples).train()
    model.save_pretrained(arguments.out / "peft")


def print_run(arguments, name, source, cost=None):
    scores = cached_json(arguments.out / f"{name}-scores.json", lambda: score(source, arguments.out))
    costs = (f"{cost['minutes']:.1f}", f"{cost['gigabytes']:.1f}") if cost else ("", "")
    print_row(name, *costs, f"{scores['loss']:.4f}", f"{scores['accuracy']:.0%}")


def learn(arguments):
    cost = train_with_tarry(arguments)
    print_header("model", "minutes", "peak GB", "held-out loss", "accuracy")
    print_run(arguments, "base", arguments.model)
    print_run(arguments, "tarry", arguments.out / "tarry", cost)


def peft(arguments):
    command = ["train_with_peft", "--model", arguments.model, "--out", arguments.out]
    ours, theirs = train_with_tarry(arguments), timed_run(arguments, "peft", command, program=[__file__])
    print_header("trained with", "minutes", "peak GB", "held-out loss", "accuracy")
    for name, cost in (("tarry", ours), ("peft", theirs)):
        print_run(arguments, name, arguments.out / name, cost)
    print(f"\nTarry is {theirs['minutes'] / ours['minutes']:.2f} times as fast.")


def large(arguments):
    settings = "chat_template=plain", "batch_size=2", "validation_tokens=512"
    command = tarry_command(
        "HuggingFaceTB/SmolLM2-1.7B", arguments.out / "long.jsonl", arguments.out / "large", 2, *settings
    )
    print(f"\nSmolLM2-1.7B took {timed_run(arguments, 'large', command)['gigabytes']:.1f} GB.")


def main():
    experiments = {function.__name__: function for function in (learn, peft, large, train_with_peft)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("experiments", nargs="+", choices=experiments)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    write_data(arguments.out)
    for name in arguments.experiments:
        experiments[name](arguments)


if __name__ == "__main__":
    main()
