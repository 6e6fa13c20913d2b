"""Reports: one HTML page, tables in other formats, and TensorBoard logs."""
