"""Studies: a file that describes an outside simulator, and the commands that work on it."""
