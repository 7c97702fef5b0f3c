"""Writes cases/FAMILY/NAME.cc, a case that compiles and is red until its scenario is filled in. See docs/suite/cases.md.

With --loop, the file points the suite's scenarios at a training loop. See docs/suite/your_loop.md.
With --from, the case replays a failure that a run has recorded. See docs/library/failures.md.
"""

import argparse
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from .commands import ROOT, CannotRun, exit_with, parser_for
from .project_build import build_file_in, needs_of
from .recorded_case import UsersCode, source_for
from .recording_file import opened_recording
from .rendering import render

WORD = "[a-z][a-z0-9_]{0,59}"
ADDRESS = "https?://[!-~]+"
RESERVED_FAMILIES = ("manual", "local", "exclusive", "external", "cpu", "emulated", "simulated", "cuda", "cases")


def rank_count(text: str) -> int:
    if not re.fullmatch("[2-9]", text):
        raise argparse.ArgumentTypeError("it needs a number from 2 to 9")
    return int(text)


def existing_folder(text: str) -> Path:
    if not os.path.isdir(text):
        raise argparse.ArgumentTypeError(f"it needs a folder, and there is none at {text!r}")
    return Path(text).resolve()


def header_name(text: str) -> str:
    path = r'[^\x00-\x1f\x7f"<>\\]+'
    if not re.fullmatch(f'{path}|"{path}"|<{path}>', text):
        raise argparse.ArgumentTypeError(f"it needs a header's path, such as models/net.h, and {text!r} is none")
    return text.strip('"')


def expression(text: str) -> str:
    code = text.strip().rstrip("; ")
    if not code or re.search(r"[\x00-\x1f\x7f]", code):
        raise argparse.ArgumentTypeError("it needs a C++ expression on one line")
    return code


def parse(arguments: list[str], root: Path) -> argparse.Namespace:
    parser = parser_for("tools/new_case", __doc__)
    parser.add_argument("case", metavar="FAMILY/NAME")
    parser.add_argument("--report", metavar="URL", action="append", default=[], help="where the failure was reported")
    parser.add_argument("--witness", action="store_true", help="also write a script for upstream's own release")
    parser.add_argument("--ranks", metavar="N", type=rank_count, help="run each arm in this many processes")
    parser.add_argument("--golden", action="store_true", help="write a golden run, which needs no report")
    parser.add_argument("--loop", action="store_true", help="write a plain LibTorch loop and its adapter instead")
    parser.add_argument(
        "--project",
        metavar="FOLDER",
        type=existing_folder,
        default=root,
        help="put the case into this project; --report is then optional, and may be any text, such as a ticket's number",
    )
    recorded = parser.add_argument_group("a recorded failure")
    recorded.add_argument("--from", dest="recording", metavar="FILE", type=Path, help="the recording; needs no --report")
    recorded.add_argument(
        "--include", metavar="HEADER", type=header_name, action="append", default=[], help="a header that the case needs"
    )
    recorded.add_argument("--model", metavar="EXPRESSION", type=expression, help="C++ that builds the model")
    recorded.add_argument("--loss", metavar="EXPRESSION", type=expression, help="C++ for the loss, in `model` and `batch`")
    options = parser.parse_args(arguments)
    is_ours = options.project == root
    if options.recording and (options.golden or options.loop or options.witness or options.ranks):
        parser.error("--from goes with none of --golden, --loop, --witness and --ranks")
    if not options.recording and (options.include or options.model or options.loss):
        parser.error("--include, --model and --loss go only with --from")
    if bool(options.model) != bool(options.loss):
        parser.error("give both --model and --loss, or neither")
    if options.loop and (options.golden or options.witness or options.ranks or options.report):
        parser.error("a loop is no case, so --loop goes with none of --golden, --witness, --ranks and --report")
    if len(options.report) > 1:
        parser.error("a case has one report")
    options.report = "".join(options.report)
    if is_ours and not (options.report or options.golden or options.loop or options.recording):
        parser.error("a case needs --report, unless it has --golden, --loop or --from, or goes into another --project")
    if options.golden and (options.witness or options.ranks):
        parser.error("a golden run has no witness and no ranks")
    if options.witness and not is_ours:
        parser.error("witnesses are for ampguard's own cases")
    return options


def check_report(report: str, is_ours: bool) -> None:
    if is_ours and report and not re.fullmatch(ADDRESS, report):
        raise CannotRun(f"{report!r} is not an http or https address; percent-encode spaces and whatever is not ASCII")
    if re.search(r"[\x00-\x1f\x7f]", report):
        raise CannotRun("--report has to be one line")


def check_name(case: str, project: Path, root: Path) -> None:
    if not re.fullmatch(f"{WORD}/{WORD}", case):
        raise CannotRun(
            f"{case!r} is not FAMILY/NAME: each is a small letter, then up to 59 small letters, digits and underscores"
        )
    family, name = case.split("/")
    if name.endswith("_test"):
        raise CannotRun("a name that ends in _test would be taken for a unit test's")
    if family in RESERVED_FAMILIES:
        raise CannotRun(f"a family is also a Bazel tag and a CTest label, and '{family}' already means something there")
    if build_file_in(project / "cases" / family):
        raise CannotRun(f"cases/{family} is a package of its own, not a family")
    # A file NAME.TOPIC.cc that is already there would be linked into the new case.
    for file in sorted(project.glob(f"cases/*/{name}.*")):
        if file.suffix in (".cc", ".py", ".json", ".safetensors"):
            raise CannotRun(f"the name is taken: {file.relative_to(project)}")
    if (root / f"cases/{case}.cc").exists():
        raise CannotRun(f"the name is taken: {root}/cases/{case}.cc")


def as_cpp_text(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    # The compiler warns of trigraphs, which begin with two question marks.
    return escaped.replace("?", "\\?") if "??" in escaped else escaped


@contextmanager
def all_or_none() -> Iterator[Callable[[Path], BinaryIO]]:
    """Yields a function that opens a new file. After an exception, the files and folders that it has made are gone."""
    with ExitStack() as undo:

        def create(file: Path) -> BinaryIO:
            for folder in reversed(file.parents):
                if not folder.is_dir():
                    folder.mkdir()
                    undo.callback(folder.rmdir)
            output = file.open("xb")
            undo.callback(file.unlink)
            return output

        yield create
        undo.pop_all()


def write_recorded_case(options: argparse.Namespace, root: Path, bazel: str) -> None:
    case, project = options.case, options.project
    family, name = case.split("/")
    code = UsersCode(list(dict.fromkeys(options.include)), options.model or "", options.loss or "")
    report = ("url" if re.fullmatch(ADDRESS, options.report) else "ticket", os.fsencode(options.report))
    needs = needs_of(project, family, code.headers)
    data = project / f"cases/{case}.safetensors"
    with opened_recording(options.recording) as recording, all_or_none() as create:
        texts = {f"cases/{case}.cc": source_for(recording, name, report, code)}
        if needs.uses_bazel and not needs.cases_build:
            texts["cases/BUILD"] = render("cases_BUILD", deps=needs.lacking_deps)
        # The source comes after its data, so that no build finds a case whose data is not whole.
        with create(data) as output:
            recording.write_smallest(output)
        for file, text in texts.items():
            with create(project / file) as output:
                output.write(os.fsencode(text))
    values = {"case": case, "bazel": bazel, "is_ours": project == root, "ampguard": os.path.relpath(root, project)}
    values |= {"recording": recording, "size": data.stat().st_size, "needs": needs, "is_filled_in": bool(code.model)}
    print(render("recorded_next_steps.txt", **values), end="")


def main(arguments: list[str], root: Path = ROOT) -> None:
    options = parse(arguments, root)
    case, project, is_ours = options.case, options.project, options.project == root
    check_name(case, project, root)
    check_report(options.report, is_ours)
    report = as_cpp_text(options.report)
    for other in sorted(project.glob("cases/*/*.cc")):
        if report and os.fsencode(f'"{report}"') in other.read_bytes():
            print(f"note: this report already has a case, {other.relative_to(project)}", file=sys.stderr)

    bazel = shlex.quote(os.path.relpath(root / "tools/bazel", project))
    if options.recording:
        write_recorded_case(options, root, bazel)
        return
    url, ticket = (report, "") if re.fullmatch(ADDRESS, options.report) else ("", report)
    values = {"url": url, "ticket": ticket, "name": case.split("/")[1], "witness": options.witness, "ranks": options.ranks}
    kind = "loop" if options.loop else "golden_run" if options.golden else "case"
    with all_or_none() as create:
        for template in [f"{kind}.cc", *(["witness.py"] if options.witness else [])]:
            with create(project / f"cases/{case}{Path(template).suffix}") as output:
                output.write(os.fsencode(render(template, **values)))
    print(render("next_steps.txt", case=case, bazel=bazel, is_ours=is_ours, kind=kind, witness=options.witness), end="")


if __name__ == "__main__":
    exit_with(main)
