"""The same as `ceg train`."""

import sys

from ceg_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
