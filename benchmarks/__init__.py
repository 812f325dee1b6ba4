"""Long studies and side-by-side timings. Run each from the project's root, with `python -m`."""

import jax

jax.config.update("jax_enable_x64", True)
