#!/usr/bin/env python3
"""Usage: act.py BUNDLE NAME ACTION

Plays a test, a compiler or the benchmark, and hangs if the bundle's file `hang` names it.
"""

import os
import signal
import sys
import time
from pathlib import Path


def names(file: str) -> list[str]:
    return Path(file).read_text().split() if Path(file).exists() else []


def hang() -> None:
    if Path("deaf").exists():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # It is a child that hangs, as a test's ranks would.
    if child := os.fork():
        Path("pid").write_text(str(child))
        os.rename("pid", "hung")
        os.wait()
    else:
        time.sleep(60)
    sys.exit(1)


def act(name: str, action: str) -> bool:
    with open("started", "a") as started:
        print(name, file=started)
    result = Path(os.devnull if action == "compile" else f"build/results/{name}.{'json' if action == 'bench' else 'xml'}")
    result.parent.mkdir(parents=True, exist_ok=True)
    result.write_text("<testsuites>\n")
    if name in names("hang"):
        hang()
    lacks_gpu = action == "cuda" and Path("no-gpu").exists()
    skipped = '<testcase><skipped/><properties><property name="not_run" value="no GPU"/></properties></testcase>'
    not_run = skipped if lacks_gpu or action == "skip" else ""
    result.write_text(f"<testsuites>{not_run}</testsuites>\n")
    if action == "crash":
        result.unlink()
        Path("source/core").write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGKILL)
    if action == "timeout":
        result.unlink()
        time.sleep(60)
    if lacks_gpu:
        return os.environ["AMPGUARD_REQUIRE_CUDA"] == "0"
    return action != "compile" or name not in names("source/broken")


is_benchmark = sys.argv[1] == "--device"
os.chdir(Path(sys.argv[0]).parent.parent if is_benchmark else sys.argv[1])
sys.exit(0 if (act("bench-cuda", "bench") if is_benchmark else act(sys.argv[2], sys.argv[3])) else 1)
