"""`python -m plmx`, the same as the `plmx` command."""

import sys

from plmx.cli import main

if __name__ == "__main__":
  sys.exit(main())
