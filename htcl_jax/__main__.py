"""`python -m htcl_jax` is the `htcl` command."""

from htcl_jax.cli import main

raise SystemExit(main())
