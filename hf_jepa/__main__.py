"""`python -m hf_jepa` and `accelerate launch -m hf_jepa` are the `hf-jepa` command."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
