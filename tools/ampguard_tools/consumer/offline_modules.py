"""Fills FOLDER with stand-ins for the modules that the pinned Bazel itself depends on, and prints a bazelrc that uses them.

With these, CI tests bzlmod where no registry can be reached.
"""

import shutil
from pathlib import Path

from ..commands import BAZEL, ROOT, exit_with, output_of, parser_for
from ..rendering import render

# WORKSPACE has these already, and a query for a package of each makes Bazel lay them out.
PACKAGES = {"platforms": "", "rules_cc": "cc", "rules_license": "rules", "rules_python": "python"}
EMPTY_MODULES = ["rules_java", "rules_proto", "apple_support", "buildozer", "protobuf", "zlib"]


def bazelrc_for_stand_ins(folder: Path) -> str:
    targets = " ".join(f"@{module}//{package}:all" for module, package in PACKAGES.items())
    output_of(BAZEL, "query", "--ui_event_filters=-info", f"set({targets})", folder=ROOT)
    external = Path(output_of(BAZEL, "info", "output_base", folder=ROOT)) / "external"
    lines = []
    for module in [*PACKAGES, *EMPTY_MODULES]:
        (folder / module).mkdir(parents=True, exist_ok=True)
        if module in PACKAGES:
            # Bazel's own copies may be read-only, so their permissions stay behind.
            shutil.copytree(external / module, folder / module, dirs_exist_ok=True, copy_function=shutil.copyfile)
        (folder / module / "MODULE.bazel").write_text(render("consumer/MODULE.bazel", module=module))
        lines.append(f'common "--override_module={module}={folder / module}"\n')
    return "".join(lines)


def main(arguments: list[str]) -> None:
    parser = parser_for("tools/consumer/offline_modules", __doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    print(bazelrc_for_stand_ins(parser.parse_args(arguments).folder.resolve()), end="")


if __name__ == "__main__":
    exit_with(main)
