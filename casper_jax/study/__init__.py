"""The implementation of `casper run`: tasks, heads, storage methods and their results."""
