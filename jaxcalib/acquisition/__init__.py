"""Which simulation to run next."""
