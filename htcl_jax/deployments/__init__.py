"""A method in production use, which learns tasks one at a time as they arrive."""
