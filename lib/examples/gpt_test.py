"""Runs the example gpt as a user would, alone and on two ranks.

The model is tiny, because products in bf16 are very slow on a processor that has no instructions for them.
"""

import fcntl
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

PROGRAM, MPIEXEC = (Path(os.environ[name]).resolve() for name in ("GPT", "MPIEXEC"))
TWO_RANKS = [MPIEXEC, "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo", "-n", "2"]
VARIABLES = os.environ | {"UCX_TLS": "self,sm", "UCX_MEM_EVENTS": "no", "FI_PROVIDER": "shm", "OMP_NUM_THREADS": "1"}
STEPS = 40
SMALL = f"text --width 32 --layers 1 --batch-size 2 --lr 0.01 --steps {STEPS} --save-every 10"
# The text is not valid UTF-8, and an epoch of it has 27 steps.
TEXT = "".join(f"Línea {line} de un texto que se repite.\n" for line in range(1, 111)).encode("latin-1")


@pytest.fixture(autouse=True)
def in_a_folder_with_the_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_bytes(TEXT)


def start(options="", launcher=()):
    command = [*launcher, PROGRAM, *SMALL.split(), *options.split()]
    return subprocess.Popen(command, env=VARIABLES, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def output_of(process, status=0):
    output = process.communicate()[0]
    assert process.returncode == status, output
    return output


def tensors_in(path):
    """Returns the type and the bytes of each tensor of a safetensors file."""
    content = Path(path).read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    del header["__metadata__"]
    return {name: (entry["dtype"], content[end:][slice(*entry["data_offsets"])]) for name, entry in header.items()}


def weights_and_state_in(path):
    return {name: tensor for name, tensor in tensors_in(path).items() if name.startswith(("model/", "optimizer/"))}


def interrupt(number, launcher):
    """Sends a signal to rank 0 in the middle of a run.

    The log is a pipe that holds about a dozen steps, so the run cannot get further ahead of this reader than that.
    """
    os.mkfifo("log")
    with open("log", "r+b", buffering=0) as log:
        fcntl.fcntl(log, fcntl.F_SETPIPE_SZ, 4096)
        process = start("--log log", [*launcher, "sh", "-c", 'echo $$ > "pid${PMI_RANK:-0}"; exec "$@"', "sh"])
        while json.loads(log.readline()).get("applied_steps") != 3:
            pass
        os.kill(int(Path("pid0").read_text()), number)
        fcntl.fcntl(log, fcntl.F_SETPIPE_SZ, 65536)
        return output_of(process)


@pytest.mark.parametrize(("number", "launcher"), [(signal.SIGTERM, []), (signal.SIGINT, []), (signal.SIGTERM, TWO_RANKS)])
def test_it_stops_on_a_signal_and_resumes_exactly(number, launcher):
    unbroken = output_of(start("--checkpoint unbroken", launcher))
    # Knowing only how often each byte occurs in this text scores 2.7.
    assert float(unbroken.removeprefix("validation loss ")) < 2.5

    stopped = re.match(r"stopped after step (\d+);", interrupt(number, launcher))
    assert 3 <= int(stopped[1]) < STEPS
    assert weights_and_state_in("gpt.safetensors") != weights_and_state_in("unbroken")

    assert output_of(start("--log resumed", launcher)) == unbroken
    assert Path("resumed").read_text().count('"outcome"') == STEPS - int(stopped[1])
    assert weights_and_state_in("gpt.safetensors") == weights_and_state_in("unbroken")
    assert len(list(Path().glob("gpt?*.safetensors"))) == 2


@pytest.mark.parametrize(
    ("options", "weights", "moments", "is_muon"),
    [
        ("", "BF16", "BF16", True),
        ("--no-compact", "BF16", "F32", True),
        ("--precision fp32 --optimizer adamw", "F32", "F32", False),
    ],
)
def test_its_flags_choose_the_weights_and_the_state(options, weights, moments, is_muon):
    output_of(start(f"--steps 1 {options}"))
    saved = tensors_in("gpt.safetensors")
    assert {dtype for name, (dtype, _) in saved.items() if name.startswith("model/")} == {weights}
    assert {dtype for name, (dtype, _) in saved.items() if name.endswith("_moment")} == {moments}
    assert "optimizer/parameter/embedding.weight/second_moment" in saved
    assert ("optimizer/parameter/block0.up.weight/second_moment" not in saved) == is_muon


def test_it_refuses_to_resume_on_another_text():
    output_of(start("--steps 1"))
    saved = Path("gpt.safetensors").read_bytes()
    Path("text").write_bytes(TEXT.replace(b"77", b"78"))
    assert "trained on another text" in output_of(start("--steps 1"), status=2)
    assert Path("gpt.safetensors").read_bytes() == saved


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, 'cannot read "text"'), (b"", "has 0 bytes"), (TEXT[:649], "at least 650")],
    ids=["missing", "empty", "short"],
)
def test_it_refuses_a_text_that_it_cannot_use(text, message):
    Path("text").unlink() if text is None else Path("text").write_bytes(text)
    assert message in output_of(start(), status=2)


@pytest.mark.parametrize(
    ("options", "message"), [("--width 10", "multiple of 4, but is 10"), ("--optimizer sgd", "sgd not in")]
)
def test_it_refuses_bad_flags(options, message):
    assert message in output_of(start(options), status=2)
