"""What the parameters are: the posterior density, its samplers, and the checks of their draws.

Start at `sample.py`, which holds the verbs. It chooses a likelihood (`approximation.py`) and a
sampler (`samplers.py`: `smc.py` or `nuts.py`), and returns a `Posterior`. That runs the posterior
`checks.py`, words them as `findings.py`, and `verdict.py` says whether it is reliable. `local/`
does the same for the surrogate of a calibration loop, which follows the posterior.
"""
