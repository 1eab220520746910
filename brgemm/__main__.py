"""`python -m brgemm`."""

import sys

from brgemm.cli import main

if __name__ == "__main__":
    sys.exit(main())
