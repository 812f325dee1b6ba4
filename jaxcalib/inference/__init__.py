"""What the parameters are: the posterior density, its samplers and their diagnostics."""
