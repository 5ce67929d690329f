"""Adds the missing samples of today's format to tests/checkpoint/released. It never replaces one.

python tests/checkpoint/store_released.py
"""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import save_file

import tarry
from tarry.checkpoint.format import FORMAT_VERSION
from tarry.checkpoint.networks import NETWORKS, all_methods
from tarry.data.tokenizing import byte_tokenizer
from tarry.engine.draft_head import PreparedHead
from tarry.quantizing import job
from tarry.retrofitting import channels, speculative
from tarry.testing import Subject
from tarry.training.trainer import Trainer

RELEASED = Path("tests/checkpoint/released")  # relative, since a run records its data's path
FOLDER = RELEASED / f"format-{FORMAT_VERSION}"
SHAPE = {"width": 8, "heads": 2, "kv_heads": 1, "ffn_width": 8}
RUN = {"layers": 2, "context": 16, "steps": 6, "checkpoint_every": 3, "validation_tokens": 64, "beta_warmup": 1}
WIDE_CACHE = {"kv_cache": "auto"}  # No processor can then round a key the other way.


def store_model(folder, method, weights="float32", **settings):
    subject = Subject(method, **SHAPE | {"vocab_size": 33} | settings)
    subject.model.save(folder)
    if weights != "float32":
        subject.model = tarry.load(folder, weights=weights, device="cpu")
        shutil.rmtree(folder)
        subject.model.save(folder)
    ids = subject.ids[:1, :16].contiguous()
    expected = {"ids": ids, "budget": torch.tensor(subject.budget, dtype=torch.float64), "logits": subject.logits(ids)}
    save_file(expected, folder / "expected.safetensors")


def store_plain(folder, method):
    model, ids = tarry.build(method, vocab_size=33, width=8).eval(), torch.arange(16)[None] * 7 % 33
    model.save(folder)
    with torch.no_grad():
        save_file(
            {"ids": ids, "budget": torch.tensor(1.0), "logits": model(ids).logits}, folder / "expected.safetensors"
        )


def store_low_bit(folder):
    """It has padding, an odd factor, kept inputs, several widths and a residual. Its run is stored unfinished too."""
    folder.mkdir(parents=True)
    (folder / "text.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(80)))
    shape = {"width": 72, "head_size": 32, "ffn_width": 64, "layers": 1, "tied": True, "vocab_size": 257, "context": 16}
    model = Subject("dense", tokenizer=byte_tokenizer(), **SHAPE | shape).model
    model.blocks[0].ffn_norm.weight.data[3] = 40
    model.save(folder / "dense")
    quantize_sample(folder, folder / "finished")
    with patch.object(job, "_fit_ends", side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
        quantize_sample(folder, folder / "unfinished")
    (folder / "unfinished" / "unfinished-gradients.safetensors").unlink()  # It is large, and is computed again.
    ids, dense = torch.arange(48, 64)[None], tarry.load(folder / "finished", weights="float32", settings=WIDE_CACHE)
    save_file({"ids": ids, "logits": dense(ids).logits.detach()}, folder / "expected.safetensors")


def store_speculative(folder):
    """The low-bit sample is its own drafter."""
    with patch.object(speculative, "LEAST_GAIN", 0):
        retrofit_speculative_sample(folder)


def store_draft_head(folder):
    """A head of the low-bit sample, beside its outputs for one token."""
    with tempfile.TemporaryDirectory() as out, patch.object(speculative, "LEAST_GAIN", 0):
        sample = RELEASED / "format-3" / "low-bit"
        tarry.retrofit(sample / "finished", data=sample / "text.txt", out=out, device="cpu")
        shutil.copytree(Path(out) / "drafter", folder)
    save_file(draft_head_outputs(folder), folder / "expected.safetensors")


def draft_head_outputs(folder):
    model = tarry.load(RELEASED / "format-3/low-bit/finished", draft=folder, device="cpu")
    prepared, ids = PreparedHead(model, model.drafter), torch.tensor(list(b"1 is 1")).numpy()
    (outputs,) = prepared.step([ids[-1]], [torch.linspace(-2, 2, 72).numpy()])
    return {"hidden": torch.from_numpy(outputs[0]), "logits": torch.from_numpy(prepared.logits(ids, *outputs))}


def retrofit_speculative_sample(out):
    source = RELEASED / "format-3" / "low-bit" / "finished"
    return tarry.retrofit(source, draft=source, out=out)


def quantize_sample(folder, out):
    return tarry.quantize(
        folder / "dense", out=out, bits=6.5, data=folder / "text.txt", fit_tokens=64, validation_tokens=16
    )


def stopping_step(self, done, real=Trainer._step):
    if done == 5:
        raise KeyboardInterrupt
    return real(self, done)


def run_with_defaults(method, folder, out):
    """A run that leaves to their defaults the settings that version 2 of the defaults changed."""
    common = {"data": folder / "text.txt", "out": out, "validation_tokens": 64, "device": "cpu"}
    tuning = {"steps": 6, "checkpoint_every": 3}
    if method in ("dense", "eve"):
        return tarry.train(method, **SHAPE | {"layers": 6 if method == "dense" else 1, "context": 16} | common | tuning)
    more = {"early-exit": {"fit_tokens": 256}, "hybrid": tuning | {"align_steps": 1, "fit_tokens": 256}}
    return tarry.retrofit(folder / "dense", method, calibration_tokens=64, **common | more.get(method, tuning))


def store_earlier_defaults(folder):
    """Run this with the release whose defaults the samples are to have."""
    folder.mkdir()
    (folder / "text.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(80)))
    run_with_defaults("dense", folder, folder / "dense")
    expected = {}
    for method in ("eve", "mod", "sdt", "hybrid", "early-exit"):
        with tempfile.TemporaryDirectory() as out:
            run_with_defaults(method, folder, out)
            expected[method] = tarry.load(out, device="cpu")(torch.arange(48, 56)[None], budget=1).hidden.detach()
        with patch.object(Trainer, "_step", stopping_step), suppress(KeyboardInterrupt):
            run_with_defaults(method, folder, folder / method)
    save_file(expected, folder / "expected.safetensors")


def retrofit_with_defaults(method, folder, out, **settings):
    """A retrofit that leaves to their defaults the settings that version 3 of the defaults changed."""
    if method == "hybrid":
        settings |= {"steps": 2, "align_steps": 1, "fit_tokens": 256, "calibration_tokens": 64, "validation_tokens": 64}
    return tarry.retrofit(folder / "dense", method, data=folder / "text.txt", out=out, device="cpu", **settings)


def store_retrofits(folder):
    """Run this with a release of version 2 of the defaults. It stores each retrofit finished, and stopped half-way."""
    folder.mkdir()
    (folder / "text.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(320)))
    run = {"layers": 4, "context": 16, "steps": 400, "validation_tokens": 64, "device": "cpu"}
    with tempfile.TemporaryDirectory() as out:
        tarry.train("dense", data=folder / "text.txt", out=out, **SHAPE | run)
        tarry.load(out, device="cpu").save(folder / "dense")
    for method in ("channels", "hybrid"):
        retrofit_with_defaults(method, folder, folder / f"{method}-finished")
        with (
            patch.object(Trainer, "_step", stopping_step),
            patch.object(channels, "protection_factors", side_effect=KeyboardInterrupt),
            suppress(KeyboardInterrupt),
        ):
            retrofit_with_defaults(method, folder, folder / f"{method}-unfinished")


def store_run(folder, tokenizer):
    """Stopped half-way, beside the logits that it should end with."""
    (folder / "data").mkdir(parents=True)
    (folder / "data" / "a.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(40)))
    (folder / "data" / "b.csv").write_text("id,text\n1,Runs of format 1 began without their tables.\n")
    settings = SHAPE | RUN | {"tokenizer": tokenizer, "vocab_size": 264, "device": "cpu"}
    with tempfile.TemporaryDirectory() as out:
        tarry.train("stt", data=folder / "data", out=out, **settings)
        model = tarry.load(out, device="cpu")
    ids = torch.tensor([model.tokenizer.encode("12 squared is")])
    with torch.no_grad():
        save_file({"ids": ids, "logits": model(ids, budget=1).logits}, folder / "expected.safetensors")
    with patch.object(Trainer, "_step", stopping_step), suppress(KeyboardInterrupt):
        tarry.train("stt", data=folder / "data", out=folder / "run", **settings)


if __name__ == "__main__":
    if not any(RELEASED.glob("*/models/convolution")):  # Only its layer of attention has heads.
        store_model(FOLDER / "models" / "convolution", "convolution", mixer_layers=[0, 2, 3])
    for name in all_methods():
        if not any(RELEASED.glob(f"*/models/{name}")):
            (store_plain if name in NETWORKS else store_model)(FOLDER / "models" / name, name)
    # Its rows have two groups of inputs. None is blocked, so no rounding of an input can differ between processors.
    if not (quantized := FOLDER / "models" / "tied-int8").exists():
        store_model(quantized, "dense", "int8", tied=True, width=72, head_size=4, layers=2)
    if not (previewed := FOLDER / "models" / "channels-int8").exists():
        store_model(previewed, "channels", "int8", tied=True, vocab_size=260, exact_logits=128, layers=2)
    if not any(RELEASED.glob("*/low-bit")):
        store_low_bit(FOLDER / "low-bit")
    if not any(RELEASED.glob("*/speculative")):
        store_speculative(FOLDER / "speculative")
    if not any(RELEASED.glob("*/draft-head")):
        store_draft_head(FOLDER / "draft-head")
    for name in ("bpe", "greedtok"):
        if not any(RELEASED.glob(f"*/runs/{name}")):
            store_run(FOLDER / "runs" / name, name)
    if not any(RELEASED.glob("*/earlier-defaults")):
        store_earlier_defaults(FOLDER / "earlier-defaults")
    if not (retrofits := RELEASED / "format-2" / "earlier-defaults").exists():
        store_retrofits(retrofits)
