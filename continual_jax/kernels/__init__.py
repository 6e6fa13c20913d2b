"""Platform-specific implementations of performance-critical operations, one module per platform."""
