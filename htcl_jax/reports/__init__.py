"""Presentation of a sweep's results: terminal tables, plots and the HTML report."""
