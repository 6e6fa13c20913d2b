"""`python -m casper_jax` is the `casper` command."""

from casper_jax.cli import main

raise SystemExit(main())
