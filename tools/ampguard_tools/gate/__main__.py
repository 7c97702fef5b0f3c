"""The entry point for tools/gate, which puts the root of the tree before the user's arguments."""

import sys
from pathlib import Path

from .command import main

sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
