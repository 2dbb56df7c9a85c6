"""`python -m ceg_jax` is `ceg`."""

from ceg_jax.cli import main

raise SystemExit(main())
