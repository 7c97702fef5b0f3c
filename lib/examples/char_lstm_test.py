"""Runs the example char_lstm as a user would, alone and on two ranks."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

PROGRAM, MPIEXEC = (Path(os.environ[name]).resolve() for name in ("CHAR_LSTM", "MPIEXEC"))
TWO_RANKS = [MPIEXEC, "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo", "-n", "2"]
VARIABLES = os.environ | {"UCX_TLS": "self,sm", "UCX_MEM_EVENTS": "no", "FI_PROVIDER": "shm", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (folder / "text").write_text("".join(f"Line {line} of a text that repeats itself.\n" for line in range(1, 201)))
    return folder


def start(folder, options, launcher=()):
    command = [*launcher, PROGRAM, "text", "--hidden", "16", "--precision", "fp16", "--accumulate", "2", *options.split()]
    return subprocess.run(command, cwd=folder, env=VARIABLES, capture_output=True, text=True, check=False)


def train(folder, options, launcher=()):
    done = start(folder, options, launcher)
    assert done.returncode == 0, done.stderr
    return done.stdout


def refusal(folder, options):
    done = start(folder, options)
    assert done.returncode != 0
    return done.stdout + done.stderr


def agree(first, second):
    """Ranks add their gradients up in another order, and that is all."""
    losses = [float(output.split()[-1]) for output in (first, second)]
    return losses[0] > 0 and abs(losses[0] - losses[1]) < 0.01


@pytest.fixture(scope="module")
def unbroken(folder):
    return train(folder, "--epochs 6 --log log")


def test_it_learns_and_logs_each_epoch(folder, unbroken):
    # A model that has learnt nothing scores log(256) = 5.5.
    assert re.match(r"validation loss [0-4]\.", unbroken)
    assert [json.loads(line)["event"] for line in (folder / "log").read_text().splitlines()].count("epoch") == 6


def test_it_resumes_exactly_and_only_when_asked(folder, unbroken):
    train(folder, "--epochs 2 --checkpoint saved")
    assert train(folder, "--epochs 6 --checkpoint saved --resume") == unbroken
    assert "saved exists" in refusal(folder, "--checkpoint saved")


def test_averaging_changes_the_result(folder, unbroken):
    assert train(folder, "--epochs 6 --swa-from 3") != unbroken


def test_two_ranks_agree_with_one(folder, unbroken):
    assert agree(train(folder, "--epochs 6", TWO_RANKS), unbroken)


def test_one_process_resumes_a_sharded_run(folder, unbroken):
    train(folder, "--epochs 3 --sharded --checkpoint shared", TWO_RANKS)
    assert agree(train(folder, "--epochs 6 --checkpoint shared --resume"), unbroken)


def test_it_explains_its_flags(folder):
    assert "--swa-from" in train(folder, "--help")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--precision fp8", "but is fp8"),
        ("--epochs -1", "--epochs: it must be a whole number, but is -1"),
        ("--resume", "--resume needs --checkpoint"),
        ("--accumulate 0", "accumulate must be at least 1, but is 0"),
    ],
)
def test_it_refuses_bad_flags(folder, options, message):
    assert message in refusal(folder, options)


def test_it_refuses_a_short_text(tmp_path):
    (tmp_path / "text").write_text("short\n")
    assert "has 6 bytes" in refusal(tmp_path, "")
