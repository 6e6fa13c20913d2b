"""Infrastructure of both commands: settings, run directories, progress bars and tables."""
