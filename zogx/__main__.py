"""`python -m zogx`."""

import sys

from zogx.cli import main

if __name__ == "__main__":
    sys.exit(main())
