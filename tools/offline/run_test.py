"""Runs the offline runner in bundles whose project compiles nothing. Needs CMake and Ninja on PATH."""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import unittest
from pathlib import Path

from runner.schedule import FOUNDING_CASES

HERE = Path(__file__).resolve().parent
FOUNDING = FOUNDING_CASES[0]
# The time runs out when something hangs, so that no outcome depends on the machine's speed.
CUT_OFF = """import pathlib, runpy, runner.processes as processes
processes.Deadline.has_passed = lambda self: pathlib.Path("hung").exists()
runpy.run_path("run")"""
NVIDIA_SMI = 'if [ -e no-gpu ]; then echo "No devices were found"; exit 6; fi; echo "GPU 0: Stand-in"'


class Runner(unittest.TestCase):
    def bundle(self, *tests):
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory(prefix="a bundle ")))
        shutil.copy(HERE / "run", self.root)
        shutil.copytree(HERE / "runner", self.root / "runner")
        shutil.copytree(HERE / "testdata", self.root / "source")
        self.write("source/tests", "\n".join(tests))
        self.write("source/input", "one")
        (self.root / "bin").mkdir()
        for name, text in {"g++": "true", "nvcc": "true", "nvidia-smi": NVIDIA_SMI}.items():
            self.write(f"bin/{name}", f"#!/bin/sh\n{text}\n").chmod(0o755)
        self.environment = {
            "PATH": f"{self.root}/bin:{os.environ['PATH']}",
            "LIBTORCH_ROOT": "/none",
            "CMAKE_BUILD_PARALLEL_LEVEL": "1",
        }

    def write(self, name, text=""):
        (self.root / name).write_text(text, encoding="utf-8")
        return self.root / name

    def start(self, *command):
        # On one processor the runner takes one test at a time.
        return subprocess.Popen(
            ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), sys.executable, *command],
            cwd=self.root,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def call(self, *arguments, ends, says="", program=("run",)):
        with self.start(*program, *arguments) as process:
            output = process.communicate()[0]
        self.assertIn(process.returncode, ends if isinstance(ends, tuple) else (ends,), output)
        self.assertIn(says, output)

    def wait_until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.02)

    def expect_the_hung_process_to_end(self):
        def has_ended():
            try:
                return "State:\tZ" in status.read_text()
            except OSError:
                return True

        status = Path("/proc", (self.root / "hung").read_text().strip(), "status")
        self.wait_until(has_ended)
        for name in ("hung", "hang"):
            (self.root / name).unlink()

    def cut_in(self, name, *steps, says=""):
        self.write("hang", name)
        self.call("--minutes", "0.1", *steps, ends=75, says=says, program=("-c", CUT_OFF))
        self.expect_the_hung_process_to_end()

    def kill_in(self, name, *steps):
        self.write("hang", name)
        with self.start("run", *steps) as process:
            self.wait_until((self.root / "hung").exists)
            process.kill()
        self.expect_the_hung_process_to_end()

    def started(self):
        return (self.root / "started").read_text().split()

    def packed(self):
        with tarfile.open(self.root / "ampguard-results.tar.gz") as archive:
            files = [member for member in archive if member.isfile()]
            return {member.name.removeprefix("results/"): archive.extractfile(member).read().decode() for member in files}

    def failures(self):
        """The gate blocks on a failure in any XML file."""
        return {name for name, text in self.packed().items() if name.endswith(".xml") and "<failure" in text}

    def test_the_founding_cases_are_those_of_the_readme(self):
        table = [line for line in (HERE / "../../README.md").read_text().splitlines() if line.endswith(".cc) |")]
        self.assertEqual([line.split("(cases/")[1].removesuffix(".cc) |") for line in table], list(FOUNDING_CASES))

    def test_the_evidence_is_packed_before_anything_else_has_to_be_built(self):
        self.bundle(
            *(
                f"{name}:{backend}:pass"
                for name in ("lib/unit", "a/case", FOUNDING, "kernels/step")
                for backend in ("cpu", "cuda")
            ),
            "kernels/step:memcheck:pass",
        )
        self.write("hang", "case.a.case")
        with self.start("run") as process:
            self.assertTrue(any("the first part is packed" in line for line in process.stdout))
            self.wait_until((self.root / "hung").exists)
            process.kill()
        self.expect_the_hung_process_to_end()
        evidence = [
            f"{FOUNDING}/cuda",
            "kernels/step/cuda",
            "kernels/step/cpu",
            "bench-cuda",
            "sanitizer/kernels/step/memcheck",
        ]
        for name in evidence:
            self.assertIn("</testsuites>", self.packed()[name + (".json" if name == "bench-cuda" else ".xml")])
        self.assertLess(self.started().index("bench-cuda"), self.started().index("case.a.case"))
        self.call(ends=0)
        rest = ["a/case/cuda", "lib/unit/cuda", "a/case/cpu", f"{FOUNDING}/cpu", "lib/unit/cpu"]
        self.assertEqual([name for name in self.started() if "." not in name and name != "object"], evidence + rest)
        self.assertEqual(self.failures(), set())

    def test_a_file_that_does_not_compile_costs_only_its_own_test(self):
        self.bundle("a/first:cpu:pass", "a/second:cpu:pass", f"{FOUNDING}:cuda:pass", "kernels/step:cuda:pass")
        self.call("tests", "cases", ends=0)
        self.write("source/broken", "case.a.first\nkernels.step")
        self.call("build", "tests", "cases", ends=1, says="FAILED: a/first/not_built: it could not be built")
        expected = {"ctest-build/build.xml", "ctest-cases/a/first/not_built.xml", "ctest-tests/kernels/step/not_built.xml"}
        self.assertEqual(self.failures(), expected)
        self.assertEqual(
            [self.started().count(name) for name in ("a/first/cpu", "a/second/cpu", f"{FOUNDING}/cuda")], [1, 2, 2]
        )

    def test_the_next_call_runs_what_has_not_finished(self):
        self.bundle("kernels/unit:host:pass", "x/a:cpu:crash", "x/b:cpu:timeout", "x/c:cpu:pass", "x/d:cpu:pass")
        self.write("deaf")
        self.cut_in("x/d/cpu", "tests", "cases", says="same command again")
        self.assertIn("step-cases.xml", self.failures())
        self.assertEqual({"x/d/cpu.xml", "ctest-cases/x/d/cpu.xml"} & self.packed().keys(), set())
        self.call("--minutes", "9", "tests", "cases", ends=1, says="FAILED: x/a/cpu: Exception")
        names = ("kernels/unit/host", "x/a/cpu", "x/b/cpu", "x/c/cpu", "x/d/cpu")
        self.assertEqual([self.started().count(name) for name in names], [1, 1, 1, 1, 2])
        self.assertIn("</testsuites>", self.packed()["x/d/cpu.xml"])
        self.assertEqual(self.failures(), {"ctest-cases/x/a/cpu.xml", "ctest-cases/x/b/cpu.xml"})
        self.assertIn('<failure message="Timeout"', self.packed()["ctest-cases/x/b/cpu.xml"])

    def test_the_next_call_goes_on_with_the_build(self):
        self.bundle("x/a:cpu:pass")
        self.cut_in("case.x.a", "cases")
        self.call("cases", ends=0)
        self.assertEqual((self.failures(), self.started().count("object")), (set(), 1))

    def test_a_build_that_can_never_fit_fails(self):
        self.bundle("x/a:cpu:pass", "x/b:cpu:pass")
        for _ in range(2):
            self.cut_in("case.x.b", "build", "cases")
        self.call("build", "cases", ends=1, says="does not fit the time limit")
        self.assertEqual(self.failures(), {"ctest-build/build.xml", "ctest-cases/x/b/not_built.xml"})
        self.assertIn("x/a/cpu.xml", self.packed())
        self.call("build", "cases", ends=0)

    def test_building_changed_sources_again_counts_as_getting_on(self):
        self.bundle("x/a:cpu:pass")
        self.call("build", ends=0)
        self.write("source/input", "two")
        self.cut_in("case.x.a", "build")
        self.call("build", ends=0)

    def test_a_failed_benchmark_leaves_no_figures(self):
        self.bundle("x/a:cpu:pass")
        self.call("bench", ends=0)
        self.write("build/ampguard_bench", "#!/bin/sh\nexit 1\n")
        self.call("bench", ends=1)
        self.assertNotIn("bench-cuda.json", self.packed())

    def test_a_test_or_a_benchmark_that_can_never_fit_fails_alone(self):
        for name, step in (("x/a/cpu", "cases"), ("bench-cuda", "bench")):
            self.bundle("x/a:cpu:pass", "x/b:cpu:pass")
            for _ in range(2):
                self.cut_in(name, "cases", "bench")
            self.call("cases", "bench", ends=1, says="does not fit the time limit")
            self.assertEqual(self.failures(), {f"ctest-{step}/{name}.xml"})
            self.assertIn("x/b/cpu.xml", self.packed())
            self.assertEqual({f"{name}.xml", f"{name}.json"} & self.packed().keys(), set())

    def test_the_limit_ends_a_call_on_the_real_clock(self):
        self.bundle("x/a:cpu:pass")
        self.write("hang", "object")
        self.call("--minutes", "0.04", ends=(1, 2, 75), says="time")
        self.assertIn("step-cases.xml", self.failures())

    def test_steps_can_be_asked_for_alone(self):
        self.bundle("lib/unit:host:pass", "x/a:cpu:pass", "x/a:simulated:skip")
        self.call("cases", "--out", ".", "tests", ends=0)
        self.call("cases", ends=0)
        self.assertEqual([self.started().count(name) for name in ("x/a/cpu", "lib/unit/host", "bench-cuda")], [2, 1, 0])
        self.assertIn("lib/unit/host.xml", self.packed())
        self.assertEqual(self.failures(), set())
        self.call("sanitizer", ends=1, says="compute-sanitizer is not on PATH")
        self.call("case", ends=2, says="there is no step 'case'")
        for minutes in ("0", "0.0", "-1", "ten", "", "nan"):
            self.call(f"--minutes={minutes}", ends=2, says="needs a number")

    def test_a_gpu_is_required(self):
        self.bundle("x/a:cuda:cuda", "kernels/b:cuda:skip", "kernels/b:memcheck:cuda")
        self.write("no-gpu")
        self.call(ends=2, says="no GPU")
        self.assertFalse((self.root / "started").exists())
        self.assertIn("step-cases.xml", self.failures())
        self.call("build", ends=0)
        self.environment["AMPGUARD_REQUIRE_CUDA"] = "0"
        self.call(ends=0, says="not a GPU run")
        self.assertEqual([name for name in self.packed() if name.startswith(("ctest-sanitizer", "bench-"))], [])
        del self.environment["AMPGUARD_REQUIRE_CUDA"]
        self.write("bin/nvidia-smi", "#!/bin/sh\necho GPU 0: Listed but unusable\n")
        self.call("cases", "tests", ends=1, says="it was skipped, but CUDA is required")
        self.assertEqual(self.failures(), {"ctest-cases/x/a/cuda.xml", "ctest-tests/kernels/b/cuda.xml"})

    def test_the_archive_blocks_after_a_kill(self):
        self.bundle("lib/unit:host:pass", "x/a:cpu:pass", f"{FOUNDING}:cuda:pass")
        self.call("tests", "cases", ends=0)
        self.kill_in("x/a/cpu", "cases")
        self.assertEqual(self.failures(), {"step-cases.xml"})
        self.assertIn(f"{FOUNDING}/cuda.xml", self.packed())
        self.call("tests", ends=0)
        self.assertNotIn("x/a/cpu.xml", self.packed())
        self.assertEqual(self.failures(), {"step-cases.xml"})
        self.call("cases", ends=0)
        self.assertEqual(self.failures(), set())

    def test_a_failure_to_pack_leaves_no_archive_that_passes(self):
        self.bundle("x/a:cpu:pass")
        self.call("cases", ends=0)
        (self.root / "ampguard-results.tar.part").symlink_to("/dev/full")
        self.call("cases", ends=2, says="No space left")
        self.assertFalse((self.root / "ampguard-results.tar.gz").exists())

    def test_changed_sources_are_built_and_run_again(self):
        self.bundle("kernels/unit:host:pass", "kernels/unit:memcheck:pass", "x/a:cpu:pass")
        self.call("sanitizer", ends=0)
        self.kill_in("x/a/cpu", "tests", "cases")
        # This is how tar leaves a file from a newer bundle.
        os.utime(self.write("source/input", "two"), (1e9, 1e9))
        self.call("tests", "cases", ends=0)
        self.assertEqual((self.root / "build/case.x.a").read_text(), "two")
        self.assertNotIn("sanitizer/kernels/unit/memcheck.xml", self.packed())
        self.assertEqual(self.started().count("kernels/unit/host"), 2)
        self.write("source/CMakeLists.txt", "message(FATAL_ERROR broken)")
        self.call(ends=2, says="configuring failed")
        self.assertIn("step-cases.xml", self.failures())


if __name__ == "__main__":
    unittest.main()
