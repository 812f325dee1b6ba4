"""Fit, propose, run, repeat."""
