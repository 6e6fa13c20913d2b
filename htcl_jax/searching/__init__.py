"""Predicts the scores of task orders from earlier runs, and searches for the extremes."""
