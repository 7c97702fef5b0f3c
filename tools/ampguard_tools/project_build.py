"""Finds out what a project's build still lacks for a new case."""

import ast
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path


@dataclass(frozen=True)
class BuildNeeds:
    uses_bazel: bool
    uses_cmake: bool
    # This is cases/BUILD or cases/BUILD.bazel, if the project has one.
    cases_build: Path | None
    lacks_bazel_call: bool
    lacks_cmake_call: bool
    # These libraries hold the case's headers, and cases/BUILD does not name them.
    lacking_deps: list[str]
    # No Bazel library was found for these headers.
    stray_headers: list[str]


def build_file_in(folder: Path) -> Path | None:
    return next((folder / name for name in ("BUILD.bazel", "BUILD") if (folder / name).is_file()), None)


def text_of(file: Path | None) -> str:
    return file.read_text(encoding="utf-8-sig", errors="replace") if file and file.is_file() else ""


def texts_in(node: ast.AST) -> list[str]:
    return [each.value for each in ast.walk(node) if isinstance(each, ast.Constant) and isinstance(each.value, str)]


def target_with_header(build: Path, header: str) -> str | None:
    """Starlark has Python's syntax, so this reads the file without Bazel. It sees literal names and globs only."""
    try:
        calls = [node for node in ast.walk(ast.parse(text_of(build))) if isinstance(node, ast.Call)]
    except (SyntaxError, ValueError):
        return None
    for call in calls:
        arguments = {keyword.arg: keyword.value for keyword in call.keywords}
        name, headers = arguments.get("name"), arguments.get("hdrs")
        patterns = [pattern.removeprefix(":").replace("**/", "*") for pattern in texts_in(headers)] if headers else []
        if isinstance(name, ast.Constant) and any(fnmatch(header, pattern) for pattern in patterns):
            return str(name.value)
    return None


def label_for(project: Path, header: Path) -> str | None:
    if header.is_absolute() or ".." in header.parts or not (project / header).is_file():
        return None
    for package in header.parents:
        if build := build_file_in(project / package):
            target = target_with_header(build, str(header.relative_to(package)))
            return target and f"//{'/'.join(package.parts)}:{target}"
    return None


def needs_of(project: Path, family: str, headers: list[str]) -> BuildNeeds:
    uses_bazel = any((project / name).is_file() for name in ("MODULE.bazel", "WORKSPACE", "WORKSPACE.bazel"))
    uses_cmake = (project / "CMakeLists.txt").is_file()
    cases_build = build_file_in(project / "cases")
    declared = text_of(cases_build)
    # A case has the headers of its own family without a library.
    others = [header for header in headers if Path(header).parent != Path("cases", family)] if uses_bazel else []
    labels = {header: label_for(project, Path(header)) for header in others}

    def is_named(label: str) -> bool:
        package, _, target = label.partition(":")
        return f'"{label}"' in declared or (package.endswith(f"/{target}") and f'"{package}"' in declared)

    return BuildNeeds(
        uses_bazel=uses_bazel,
        uses_cmake=uses_cmake,
        cases_build=cases_build and cases_build.relative_to(project),
        lacks_bazel_call=uses_bazel and "ampguard_cases(" not in declared,
        lacks_cmake_call=uses_cmake and "ampguard_add_cases" not in text_of(project / "CMakeLists.txt"),
        lacking_deps=sorted({label for label in labels.values() if label and not is_named(label)}),
        stray_headers=[header for header, label in labels.items() if not label and (project / header).is_file()],
    )
