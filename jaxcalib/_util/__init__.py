"""Plumbing for JAX, names and text, with no statistics in it."""
