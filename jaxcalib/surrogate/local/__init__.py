"""The surrogate that follows the posterior: all outputs under one kernel, fitted where it matters."""
