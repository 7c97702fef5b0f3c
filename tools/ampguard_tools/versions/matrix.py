"""Runs the cases on several releases of LibTorch from PyPI, and prints the matrix as Markdown.

  tools/matrix                                     the oldest supported release, the pinned one and the newest
  tools/matrix --releases 2.10..2.16 autocast      one family, on every release of that range
  tools/matrix --releases 2.12.1,2.16 FAMILY/NAME  one case, on 2.12.1 and on the newest 2.16.x

The exit status is 0 if nothing is red, 1 if something is, and 2 if the matrix could not be made.
docs/suite/versions.md says more.
"""

from pathlib import Path

from ..commands import ROOT, exit_with, parser_for
from .builder import separate_builder
from .options import add_shared_options, workspace_for
from .releases import releases_named, usual_releases
from .summaries import Summaries
from .table import markdown_of


def main(arguments: list[str], root: Path = ROOT) -> int:
    parser = parser_for("tools/matrix", __doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a family or a FAMILY/NAME; by default all cases")
    parser.add_argument("--releases", metavar="LIST", help="releases and ranges, with commas between them")
    add_shared_options(parser)
    options = parser.parse_intermixed_args(arguments)
    workspace = workspace_for(options, root)
    cases = workspace.cases(options.names)
    releases = usual_releases() if options.releases is None else releases_named(options.releases)
    with separate_builder() as builder:
        summaries = Summaries(builder, workspace, options.fresh)
        matrix = {release: summaries.outcomes(cases, release, options.cuda) for release in releases}
        print(markdown_of(matrix), flush=True)
    return int(any(outcome.is_red for outcomes in matrix.values() for outcome in outcomes))


if __name__ == "__main__":
    exit_with(main)
