"""A small repository whose tools/bazel is a fake, and a fake uv with a few releases of torch."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ..commands import ROOT, status_of
from ..witnessing import environment
from . import builder, releases

ON_PYPI = ["2.9.1", "2.10.0", "2.11.0", "2.12.0", "2.12.1", "2.13.0", "2.14.0", "2.14.1", "2.16.0"]
DEPENDENCIES = ["nvidia-cublas==13.1", "nvidia-cuda-cupti-cu12==12.8", "nvidia-cuda-runtime==13.0", "triton==3.6"]

# A case's file holds a Python expression. Its value is a status, a status for each back end, or a way to end badly.
FAKE_BAZEL = """
import json, os, sys

def option(name):
    return next(each.partition("=")[2] for each in sys.argv if each.startswith(name + "="))

root = os.environ.get("LIBTORCH_ROOT")
release = open(root + "/../../../../release").read() if root else "2.14.1"
library = open("library").read()
cases = [each.partition(":")[2] for each in sys.argv if each.startswith("//cases:")]
with open(os.environ["BAZEL_CALLS"], "a") as calls:
    print(json.dumps({"release": release, "cases": cases, "arguments": sys.argv[1:], "folder": os.getcwd()}), file=calls)
print("Bazel's chatter")
events, code = [], 0
for case in cases:
    value = eval(open(f"cases/{case}.cc").read(), {"v": tuple(map(int, release.split("."))), "library": library})
    folder = f"{option('--output_base')}/{case}"
    os.makedirs(folder, exist_ok=True)
    if value == "interrupt":
        sys.exit(8)
    if value == "broken" or "broken" in library:
        open(folder + "/stderr", "w").write("From a.cc:\\nlib/a.h:3: \\x1b[0;1;31merror: \\x1b[0mno member named 'x'\\n")
        events.append({"action": {"label": "//lib:a", "stderr": {"uri": f"file://{folder}/stderr"}}})
        code = 1
        continue
    gpu = "--config=gpu" in sys.argv
    backends = ["cuda"] if gpu else ["cpu", "simulated", "cuda"]
    tests, passed = "", value not in ("crash", "crash at exit", "timeout", "assertion")
    for backend in backends if value not in ("crash", "timeout", "silent") else []:
        status = value.get(backend, "verified") if isinstance(value, dict) else value
        status = "verified" if status in ("crash at exit", "assertion") else status
        passed = passed and status not in ("regressed", "not reproduced")
        record = {"format": 2, "case": case, "check": "sums", "backend": backend, "reason": "a | `b`\\nmore"}
        record["status"] = "not run" if backend == "cuda" and not gpu else status
        record["environment"] = {"libtorch": os.environ.get("BUILT_WITH", release)}
        text = json.dumps(record).replace('"', "&quot;")
        failure = '<failure message="1 is not 2"/>' if value == "assertion" else ""
        tests += f'<testcase>{failure}<properties><property name="ampguard" value="{text}"/></properties></testcase>'
    open(folder + "/test.xml", "w").write(f"<testsuites><testsuite>{tests}</testsuite></testsuites>")
    result = {"status": "PASSED" if passed else "TIMEOUT" if value == "timeout" else "FAILED"}
    result["testActionOutput"] = [{"name": "test.xml", "uri": f"file://{folder}/test.xml"}]
    events.append({"id": {"testResult": {"label": "//cases:" + case}}, "testResult": result})
    code = code or (0 if passed else 3)
open(option("--build_event_json_file"), "w").write("".join(json.dumps(event) + "\\n" for event in events))
sys.exit(code)
"""


def numbers(text):
    return tuple(map(int, text.split(".")))


def meets(release, condition):
    sign, wanted = re.fullmatch(r"(==|>=|<)(.*)", condition).groups()
    if sign == "==":
        return numbers(release)[: 2 if wanted.endswith("*") else 3] == numbers(wanted.removesuffix(".*"))
    return (numbers(release) < numbers(wanted)) == (sign == "<")


class Repository:
    def __init__(self, folder, capfd):
        self.root = folder / "ampguard"
        self.cache = folder / "cache"
        self.calls_file = folder / "calls"
        self.capfd = capfd
        self.installs = []
        self.write("tools/bazel", f"#!{sys.executable} -IS\n{FAKE_BAZEL}").chmod(0o755)
        (self.root / "tools/build").mkdir()
        shutil.copy(ROOT / "tools/build/source_digest", self.root / "tools/build")
        self.write("BUILD", 'bool_flag(name = "unity")')
        self.write("library", "sound")
        self.git("init", "--quiet")
        self.git("add", ".")

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)
        return self.root / name

    def git(self, *arguments):
        settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *settings, *arguments], cwd=self.root, text=True).strip()

    def commit(self, subject):
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "-m", subject)
        return self.git("rev-parse", "--short", "HEAD")

    def uv(self, *arguments, given=""):
        if arguments[:2] == ("pip", "compile"):
            found = [each for each in ON_PYPI if all(meets(each, part) for part in given.removeprefix("torch").split(","))]
            if not found:
                raise environment.WitnessError("No solution found")
            return "\n".join([f"torch=={found[-1]}", *([] if "--no-deps" in arguments else DEPENDENCIES)])
        if arguments[:2] == ("pip", "install"):
            prefix = arguments[3].parents[1]
            (prefix / f"lib/python{releases.PYTHON}/site-packages/torch").mkdir(parents=True)
            (prefix / "release").write_text(arguments[5].removeprefix("torch=="))
            self.installs.append(list(arguments[5:]))
        return ""

    def run(self, main, *arguments):
        """Returns the exit status and the standard output, and keeps the errors and this run's calls of Bazel."""
        self.calls_file.write_text("")
        status = status_of(lambda: main(list(arguments), self.root))
        output, self.errors = self.capfd.readouterr()
        self.calls = [json.loads(line) for line in self.calls_file.read_text().splitlines()]
        return status, output


@pytest.fixture
def repository(tmp_path, monkeypatch, capfd):
    made = Repository(tmp_path, capfd)
    for module in (environment, releases):
        monkeypatch.setattr(module, "uv", made.uv)
        monkeypatch.setattr(module, "interpreter", Path)
    for module in (environment, builder):
        monkeypatch.setattr(module, "cache", lambda: made.cache)
    monkeypatch.setenv("BAZEL_CALLS", str(made.calls_file))
    monkeypatch.delenv("LIBTORCH_ROOT", raising=False)
    return made
