"""A lossy store of networks with error checks: its records, its operations and its file format."""
