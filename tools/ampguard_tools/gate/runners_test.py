"""A runner that has begun has to have finished."""

import random

from .fake_tree import environment

PROGRAMS = ("kernels/step_test", "lib/amp/scaler_test")


def test_a_runner_that_stopped_is_not_hidden_by_one_that_finished(tree):
    for runner in ("results/a", "results/b"):
        tree.write_runner(runner)
    assert tree.judge() == 0
    tree.remove("results/b/cases/two")
    assert tree.judge() == 1
    assert "results/b did not finish" in tree.output


def test_half_of_a_folder_cannot_be_written_over_with_another_libtorch(tree):
    newer = {"environment": environment(libtorch="2.16.0")}
    tree.write_runner("results/a", change=lambda record: newer if record["case"] == "one/first" else {})
    assert tree.judge() == 1
    assert "results/a did not finish" in tree.output


def test_parts_of_one_runner_can_be_named_from_inside_it(tree, monkeypatch):
    tree.add(*(f"{program}.cc" for program in PROGRAMS))
    tree.write_runner("results")
    for program in PROGRAMS:
        tree.write_program(program, {"One/cpu": "passed"})
    monkeypatch.chdir("results")
    assert tree.gate("--require", "cpu", "--results", "cases", "kernels", "lib") == 0


def test_no_part_of_passing_results_can_be_lost_or_spoiled(tree):
    tree.add(*(f"{program}.cc" for program in PROGRAMS))
    tree.write("fleet.toml", "environments.cpu.backend = 'cpu'\nenvironments.gpu.backend = 'cuda'")
    for backend in ("cpu", "cuda"):
        outcomes = {f"{test}/{each}": "passed" * (each == backend) for test in ("One", "Two") for each in ("cpu", "cuda")}
        # A test needs only one run, which two runners may have from one cache.
        outcomes["WithNoBackEnd"] = "passed"
        programs = {name: tree.program_xml(name, outcomes, environment=environment(backend)) for name in PROGRAMS}
        for runner in (f"results/{backend}1", f"results/{backend}2"):
            tree.write_runner(runner, backend)
            for name, xml in programs.items():
                tree.write(f"{runner}/{name}/test.xml", xml)
    passing = {str(file.relative_to(tree.root)): file.read_text() for file in sorted(tree.root.glob("results/**/*.xml"))}
    arguments = ("--fleet", "fleet.toml", "--repeat", 2, "--results", "results")
    assert tree.gate(*arguments) == 0

    for seed in range(200):
        chance = random.Random(seed)
        path, text = chance.choice(list(passing.items()))
        start = chance.choice([text.find, text.rfind])("<testcase")
        close = text.find("</testcase>", start)
        end, place = close + len("</testcase>"), chance.randrange(len(text) - 2)
        digest = tree.described.test_sources if "ampguard_tests" in text else tree.described.sources
        spoiled = [
            text[:start] + text[end:],
            text[:place],
            f"{text[:place]}\0{text[place + 1 :]}",
            text.replace(digest, f"x{digest[1:]}"),
            text[:end] + text[start:],
            text + text,
            chance.choice([other for other in passing.values() if other != text]),
            f"{text[:close]}<failure/>{text[close:]}",
            f'{text[:start]}<testcase name="lost"><error/></testcase>{text[start:]}',
        ]
        lost = [path, "/".join(path.split("/")[:2]), "/".join(path.split("/")[:3])]
        slip = seed % (len(spoiled) + len(lost))
        if slip < len(spoiled):
            tree.write(path, spoiled[slip])
        else:
            tree.remove(lost[slip - len(spoiled)])

        assert tree.gate(*arguments) != 0, f"seed {seed}, slip {slip} in {path}"
        assert tree.verdict["verdict"] == "block"
        for each, content in passing.items():
            tree.write(each, content)
    assert tree.gate(*arguments) == 0
