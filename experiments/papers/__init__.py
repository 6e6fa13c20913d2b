"""The settings, tuning and plots that the scripts for the two papers share."""
