"""Measures the peak memory of a training process, alone and as one of two under DDP and FSDP2.

    python benchmarks/sharding.py --data tinyshakespeare.txt

The batch is small, so that weights, gradients and optimiser state are most of the memory. The peak covers the whole
command, from building the model to saving it.
"""

import argparse
import json
import tempfile
from pathlib import Path

from common import print_header, print_row, timed_command

SETTINGS = {"layers": 16, "width": 768, "ffn_width": 2048, "heads": 12, "kv_heads": 12, "context": 32, "batch_size": 2}
SETTINGS |= {"steps": 2, "validation_tokens": 128, "optimizer": "adamw", "device": "cpu"}
TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1")
TORCHRUN += ("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "-m", "tarry")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--method", default="mod")
    arguments = parser.parse_args()
    print_header("parallel", "parameters", "the larger process's peak, GB", "validation loss")
    for parallel in ("none", "ddp", "fsdp"):
        with tempfile.TemporaryDirectory() as out:
            command = ["train", "--method", arguments.method, "--data", arguments.data, "--out", out]
            command += [f"--set={key}={value}" for key, value in (SETTINGS | {"parallel": parallel}).items()]
            cost = timed_command(command) if parallel == "none" else timed_command(command, TORCHRUN)
            result = json.loads(Path(out, "run.json").read_text())["result"]
        print_row(
            parallel, f"{result['parameters']:,}", f"{cost['gigabytes']:.2f}", f"{result['validation']['loss']:.3f}"
        )


if __name__ == "__main__":
    main()
