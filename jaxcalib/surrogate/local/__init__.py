"""The surrogate that follows the posterior: one kernel, fitted to the runs that matter."""
