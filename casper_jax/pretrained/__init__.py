"""Fine-tunes and adapters of supported architectures, which the store checks without user code."""
