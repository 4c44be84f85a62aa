"""Times broadcast over a sweep of sizes. Run with --help for the flags."""

import sys

from runner.cli import main

if __name__ == "__main__":
    sys.exit(main("broadcast"))
