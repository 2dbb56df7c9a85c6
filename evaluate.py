"""The same as `ceg evaluate`."""

import sys

from ceg_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
