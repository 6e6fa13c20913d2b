"""Array compression, and the sensitivity metrics that weight the compression error."""
