"""Pretrain a JEPA encoder: `accelerate launch recipes/pretrain.py --help` lists the settings."""

import sys

from hf_jepa.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
