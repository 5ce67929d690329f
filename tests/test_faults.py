"""Real faults, caused in subprocesses or by a local server. training/test_runs.py covers resuming after a crash."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from helpers import ROOT, SMALL_RUN, as_flags, contents, tiny_transformers_model

import tarry
from tarry.checkpoint import format
from tarry.training.folder import RunFolder

RUN = SMALL_RUN | {"checkpoint_every": 2}


def python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)


def assert_one_line_error(done, cause):
    errors = [line for line in done.stderr.splitlines() if line.startswith("tarry: error")]
    assert (done.returncode, len(errors), "Traceback" in done.stderr) == (2, 1, False), done.stderr
    assert cause in errors[0]


# From the third step on, the system lets no file grow past 50 kB: it fails the write, or kills the writer.
WITH_FILE_SIZE_LIMIT = """
import resource, signal, sys
from tarry.cli.main import main
from tarry.training.trainer import Trainer

def limited_step(self, step, real=Trainer._step):
    if step == 3:
        signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[1]))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    return real(self, step)

Trainer._step = limited_step
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.parametrize("handler", ["SIG_IGN", "SIG_DFL"], ids=["the disk fills", "killed while writing"])
@pytest.mark.slow
def test_a_checkpoint_that_is_cut_short_leaves_the_last_one(corpus, tmp_path, handler, caplog):
    done = python(WITH_FILE_SIZE_LIMIT, handler, "train", "--data", corpus, "--out", tmp_path / "run", *as_flags(RUN))
    if handler == "SIG_IGN":
        assert_one_line_error(done, "checkpoint.safetensors")
    else:
        assert done.returncode < 0
    for name in ("run", "uninterrupted"):
        tarry.train(data=corpus, out=tmp_path / name, **RUN)
    assert "at step 2" in caplog.text
    assert contents(tmp_path / "run").keys() == contents(tmp_path / "uninterrupted").keys()
    torch.testing.assert_close(*(tarry.load(tmp_path / name).state_dict() for name in ("run", "uninterrupted")))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="this system has no device that is always full")
@pytest.mark.parametrize("name", ["tokenizer.json", "config.json"])
def test_a_full_disk_leaves_the_saved_model_whole(trained, tmp_path, name):
    trained.save(tmp_path)
    before = contents(tmp_path)
    with format.claim(tmp_path):
        (tmp_path / f"{name}.partial").symlink_to("/dev/full")
        with pytest.raises(tarry.TarryError, match=f"{name}: No space left"):
            format.save(tmp_path, tarry.build("mod", tokenizer=trained.tokenizer), trained.tokenizer)
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_second_process_is_kept_out_of_a_running_folder(corpus, tmp_path):
    with RunFolder.claim(tmp_path, {}):
        arguments = "train", "--data", corpus, "--out", tmp_path, *as_flags(RUN)
        assert_one_line_error(python("import tarry.__main__", *arguments), "another process is writing")


@pytest.mark.parametrize("name", ["../model.safetensors", "/etc/hostname", "inner/../../a", "..", "..\\a", ""])
def test_an_index_cannot_point_outside_its_folder(tmp_path, name):
    tiny_transformers_model("llama").save_pretrained(tmp_path)
    (folder := tmp_path / "model").mkdir()
    shutil.copy(tmp_path / "config.json", folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    with pytest.raises(tarry.TarryError, match="not a file of its folder"):
        tarry.load(folder)


class Hub(BaseHTTPRequestHandler):
    """Serves one model. While `server.truncates` is true, it closes the connection part-way through the weights."""

    def do_GET(self):
        files, name = self.server.files, self.path.partition("?")[0].rpartition("/")[2]
        listing = [
            {"type": "file", "path": path, "size": len(content), "oid": git_hash(content)}
            for path, content in files.items()
        ]
        model = {"id": "owner/model", "sha": "a" * 40, "siblings": [{"rfilename": path} for path in files]}
        body = files.get(name) or json.dumps(listing if "/tree/" in self.path else model).encode()
        self.send_response(200)
        for key, value in {"Content-Length": len(body), "ETag": git_hash(body), "X-Repo-Commit": model["sha"]}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:1000] if self.server.truncates and name == "model.safetensors" else body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def git_hash(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


@pytest.mark.slow
def test_a_cut_off_download_says_so_and_the_next_try_is_whole(run, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.truncates = contents(run), True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path)}
        hub |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
        command = "import tarry.__main__", "generate", "owner/model", "The", "--max-new-tokens", 5, "--temperature", 0
        assert_one_line_error(python(*command, **hub), "owner/model")
        server.truncates = False
        done = python(*command, **hub)
        server.shutdown()
    assert done.stdout == tarry.generate(tarry.load(run), "The", max_new_tokens=5, temperature=0) + "\n"


SMALL_KERNEL = """
from tarry.kernels.jit import entry_point

@entry_point
def double(x):
    return 2 * x
"""


@pytest.mark.parametrize("fault", ["nowhere to write", "a damaged cache", "zeroed code", "a full disk"])
def test_kernels_run_whatever_is_wrong_with_their_cache(tmp_path, fault):
    """To make a cache folder unwritable, a file is put in its place, which works even for the superuser."""
    shutil.copytree(ROOT / "src" / "tarry", tmp_path / "tarry", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "tarry" / "kernels" / "small.py").write_text(SMALL_KERNEL)
    (tmp_path / "tarry" / "kernels" / "__pycache__").touch()
    environment = {"PYTHONPATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CACHE_DIR": ""}
    code = "from tarry.kernels.small import double; print(double(21))"
    if fault == "nowhere to write":
        (tmp_path / "cache").touch()
    elif fault == "a full disk":
        code = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); " + code
    else:
        first, second = python(code, **environment), python(code, **environment)
        assert ("compiling the kernels" in first.stderr, second.stderr) == (True, "")
        if fault == "zeroed code":  # It still unpickles.
            (path,) = tmp_path.glob("cache/**/*.nbc")
            stored = path.read_bytes()
            start = re.search(b"\x7fELF|\xcf\xfa\xed\xfe", stored).start()
            path.write_bytes(stored[: start + 64] + bytes(1000) + stored[start + 1064 :])
        else:
            assert [os.truncate(path, 60) for path in tmp_path.glob("cache/**/*.nb?")]
    done = python(code, **environment)
    assert (done.stdout, done.returncode) == ("42\n", 0), done.stderr
    assert done.stderr.count("compiling the kernels") == 1
    assert ("set NUMBA_CACHE_DIR" in done.stderr) == (fault == "nowhere to write")


def test_a_full_disk_under_tensorboard_is_one_line(corpus, tmp_path):
    limited = WITH_FILE_SIZE_LIMIT.replace("50_000", "100")
    settings = as_flags(RUN | {"checkpoint_every": 8, "log_every": 1})
    done = python(limited, "SIG_IGN", "train", "--data", corpus, "--out", tmp_path, "--tensorboard", *settings)
    assert_one_line_error(done, "events.out")


def test_a_reader_that_closes_the_pipe_is_no_failure():
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run([sys.executable, "-u", "-m", "tarry", "methods"], stdout=writer, check=False).returncode == 0
    os.close(writer)
