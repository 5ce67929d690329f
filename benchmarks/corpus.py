"""Measures the peak memory of preparing corpora of two sizes, each in a fresh process.

    python benchmarks/corpus.py --text wikitext2-test.txt --out runs/corpus

It writes up to 3 GB under --out.
"""

import argparse
import json
import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from common import print_header, print_row

from tarry.data.sources import TextSource
from tarry.data.tokenizing import byte_tokenizer
from tarry.evaluation.machine import peak_memory
from tarry.training.corpus import prepare_corpus
from tarry.training.folder import RunFolder
from tarry.training.settings import DataSettings

SIZES = (10**8, 10**9)
FORMATS = {  # the file's suffix, and a function that formats each line of the text
    "text": (".txt", lambda line: line + "\n"),
    "text with no line breaks": (".txt", lambda line: line),
    "JSON Lines": (".jsonl", lambda line: json.dumps({"text": line}) + "\n"),
    "a JSON array on one line": (".json", lambda line: json.dumps({"text": line}) + ","),
}


def prepare(path):
    source = TextSource(path)
    source.fingerprint()
    sizes = {"length": 256, "calibration_tokens": 16_384, "validation_tokens": 16_384}
    prepare_corpus(RunFolder(path.parent), source, byte_tokenizer(), DataSettings(), **sizes, progress=False)
    return peak_memory(torch.device("cpu"))


def measure_peak(folder, suffix, content, size):
    folder.mkdir(parents=True)
    try:
        with (path := folder / f"corpus{suffix}").open("wb") as file:
            file.write(b"[" * (suffix == ".json"))
            while file.tell() < size:
                file.write(content)
            file.write(b'{"text": "The end."}]' * (suffix == ".json"))
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(prepare, path).result()
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path, required=True, help="a text that is repeated to reach each size")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    arguments = parser.parse_args()
    lines = [line for line in arguments.text.read_text("utf-8").splitlines() if line.strip()]
    print_header("peak MB", *(f"{size // 10**6:,} MB" for size in SIZES))
    for title, (suffix, format_line) in FORMATS.items():
        content = "".join(map(format_line, lines)).encode()
        print_row(title, *(f"{measure_peak(arguments.out, suffix, content, size) / 1e6:.0f}" for size in SIZES))
