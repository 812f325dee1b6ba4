"""Searches for a design: row exchanges, gradients and annealing, within a feasible region."""
