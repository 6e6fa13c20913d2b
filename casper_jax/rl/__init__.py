"""Control policies for Brax environments: training, scoring, task recognition and rendering."""
