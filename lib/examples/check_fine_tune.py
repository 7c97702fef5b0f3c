"""Usage: check_fine_tune.py PROGRAM

Downloads all-MiniLM-L6-v2, fine-tunes it for ten steps with the C++ example and in Python, and compares the two.
"""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from fine_tune import fine_tune, validation_loss
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification

ROOT = Path(__file__).resolve().parents[2]
STEPS = 10
BATCH_SIZE = 16
# Both sides draw the same dropout masks, so only the order of fp32 sums differs: about 100 roundings of 6e-8, which
# Adam's first steps, being of fixed length, can magnify tenfold.
TOLERANCE = 1e-4


def write_data(model: Path, folder: Path) -> tuple[Path, Path]:
    """Lines of this repository, labelled as prose (0) or C++ (1) by the file that they are from."""
    kinds = [
        [
            line
            for file in sorted(ROOT.glob(pattern))
            for line in file.read_text(encoding="utf-8").splitlines()
            if len(line) > 60
        ]
        for pattern in ("docs/**/*.md", "lib/optim/*.cc")
    ]
    texts = [line for pair in zip(kinds[0][:64], kinds[1][:64], strict=True) for line in pair]
    tokens = AutoTokenizer.from_pretrained(model)(texts, padding=True, truncation=True, max_length=40, return_tensors="pt")
    data = {"input_ids": tokens["input_ids"], "attention_mask": tokens["attention_mask"], "labels": torch.arange(128) % 2}
    training, validation = folder / "training.safetensors", folder / "validation.safetensors"
    save_file({name: column[:96] for name, column in data.items()}, training)
    save_file({name: column[96:] for name, column in data.items()}, validation)
    return training, validation


def agree(what: str, ours: list[float], theirs: list[float]) -> bool:
    worst = max(abs(a - b) / abs(b) for a, b in zip(ours, theirs, strict=True))
    print(f"{what}: the largest relative difference from Python is {worst:.1e}")
    return all(math.isclose(a, b, rel_tol=TOLERANCE) for a, b in zip(ours, theirs, strict=True))


def check(program: str, folder: Path) -> bool:
    wanted = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.txt"]
    model = Path(snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=wanted))
    training, validation = write_data(model, folder)

    def run(out: str, *flags: str) -> Path:
        sizes = [f"--steps={STEPS}", f"--batch-size={BATCH_SIZE}", "--in-order"]
        subprocess.run([program, model, training, validation, folder / out, *sizes, *flags], check=True)
        return folder / out

    unbroken = run("unbroken")
    log = [json.loads(line) for line in (unbroken / "log.jsonl").read_text(encoding="utf-8").splitlines()]
    ours = [line for line in log if line["event"] == "step"]
    scored = [line["metrics"]["loss"] for line in log if line["event"] == "validation"]
    theirs = fine_tune(model, training, validation, STEPS, BATCH_SIZE)
    results = [
        agree(key, [step[key] for step in ours], [step[key] for step in theirs["steps"]]) for key in theirs["steps"][0]
    ]
    results.append(agree("validation loss of the average", scored, [theirs["validation_loss"]]))

    exported = BertForSequenceClassification(BertConfig.from_pretrained(model, num_labels=2))
    exported.load_state_dict(load_file(unbroken / "model.safetensors"), strict=True)
    results.append(agree("the export, loaded strictly", scored, [validation_loss(exported, load_file(validation))]))

    run("resumed", "--pause-at=4")
    resumed = run("resumed", "--resume")
    for name in ("run.safetensors", "model.safetensors"):
        results.append((resumed / name).read_bytes() == (unbroken / name).read_bytes())
        print(f"{name} after a resume is {'the same' if results[-1] else 'DIFFERENT'}, byte for byte")
    return all(results)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if check(sys.argv[1], Path(scratch)) else 1)
