"""Where things can be: boxes, priors, and well-spread points in them."""
