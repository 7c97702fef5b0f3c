"""Times whole training steps of ampguard's Trainer against the same recipe in PyTorch.

docs/library/performance.md has the method.
"""

import argparse
import math
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

VOCABULARY = 64
WIDTH = 128
HEADS = 4
STEPS_A_ROUND = 20
WARM_UP_ROUNDS = 2
# The losses are compared after the warm-up, before rounding has had time to grow. bf16 keeps 8 bits.
TOLERANCES = {"fp32": 1e-3, "bf16": 3e-2}
# OpenMP's idle threads spin for 0.2 s, and would take the cores from whoever's turn it is.
PAUSE_SECONDS = 0.25

Steps = Callable[[int], tuple[float, float]]


class Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 32)
        self.lstm = nn.LSTM(32, 64, num_layers=2, batch_first=True)
        self.head = nn.Linear(64, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        embedded = self.embedding(tokens)
        # Autocast would do this too, but only after choosing oneDNN, which throws on a processor with no bf16 LSTM.
        if torch.is_autocast_enabled("cpu"):
            embedded = embedded.bfloat16()
        return self.head(self.lstm(embedded)[0])


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_norm = nn.LayerNorm(WIDTH)
        self.mix = nn.Linear(WIDTH, 3 * WIDTH)
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.second_norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.mix(self.first_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind()
        attended = nn.functional.scaled_dot_product_attention(*parts, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.second_norm(x))))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.embedding(tokens)))


# Each with its batch's rows and length.
MODELS: dict[str, tuple[Callable[[], nn.Module], int, int]] = {"lstm": (Lstm, 16, 20), "transformer": (Transformer, 8, 64)}


def steps_in_pytorch(model: nn.Module, precision: str, tokens: torch.Tensor, targets: torch.Tensor) -> Steps:
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, fused=True)
    batches = list(zip(tokens.unbind(), targets.unbind(), strict=True))
    taken = 0

    def take(steps: int) -> tuple[float, float]:
        nonlocal taken
        start = time.perf_counter()
        for _ in range(steps):
            inputs, expected = batches[taken % len(batches)]
            taken += 1
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
                loss = nn.functional.cross_entropy(model(inputs).flatten(0, 1), expected.flatten())
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            optimizer.step()
        return time.perf_counter() - start, loss.item()

    return take


def steps_in(program: subprocess.Popen[str]) -> Steps:
    def take(steps: int) -> tuple[float, float]:
        print(steps, file=program.stdin, flush=True)
        answer = program.stdout.readline().split() if program.stdout else []
        if not answer:
            raise SystemExit("whole_step: the C++ program has ended")
        return float(answer[0]), float(answer[1])

    return take


def median_with_interval(ratios: list[float]) -> str:
    """The interval is the sign test's at 95%, which needs at least 6 rounds."""
    ordered, count = sorted(ratios), len(ratios)
    outside = [k for k in range(count) if 40 * sum(math.comb(count, i) for i in range(k + 1)) <= 2**count]
    interval = f" ({ordered[outside[-1]]:.3f} to {ordered[-1 - outside[-1]]:.3f})" if outside else ""
    return f"{statistics.median(ordered):.3f}{interval}"


def compare(program: Path, name: str, precision: str, rounds: int) -> str:
    torch.manual_seed(1)
    kind, rows, length = MODELS[name]
    model = kind()
    tokens = torch.randint(VOCABULARY, (STEPS_A_ROUND, rows, length))
    # Something to learn, so that a side which does not train is told by its loss.
    targets = (tokens + 1) % VOCABULARY
    with tempfile.TemporaryDirectory() as folder:
        save_file(model.state_dict(), Path(folder) / "weights.safetensors")
        save_file({"tokens": tokens, "targets": targets}, Path(folder) / "batches.safetensors")
        command = [str(program), name, precision, folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as running:
            sides = {"ours": steps_in(running), "theirs": steps_in_pytorch(model, precision, tokens, targets)}
            ours, theirs = (take(WARM_UP_ROUNDS * STEPS_A_ROUND)[1] for take in sides.values())
            if not math.isclose(ours, theirs, rel_tol=TOLERANCES[precision]):
                raise SystemExit(f"whole_step: the two do not do the same work: {name}'s losses are {ours} and {theirs}")
            seconds: dict[str, list[float]] = {side: [] for side in sides}
            for number in range(rounds):
                for side in sorted(sides, reverse=number % 2 == 1):
                    time.sleep(PAUSE_SECONDS)
                    sides[side](1)  # wakes the threads and the caches
                    seconds[side].append(sides[side](STEPS_A_ROUND)[0])
    ratios = [a / b for a, b in zip(seconds["theirs"], seconds["ours"], strict=True)]
    milliseconds = statistics.median(seconds["ours"]) / STEPS_A_ROUND * 1e3
    return f"{name:<12}{precision}  {milliseconds:.2f} ms  vs_python {median_with_interval(ratios)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="//tools/bench:whole_step, built with -c opt")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--precisions", nargs="+", choices=list(TOLERANCES), default=list(TOLERANCES))
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not arguments.program.is_file():
        parser.error("it needs at least one round, and a program that exists")
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}")
    for name in MODELS:
        for precision in arguments.precisions:
            print(compare(arguments.program.resolve(), name, precision, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
