"""The bounded optimiser that every gradient search uses."""
