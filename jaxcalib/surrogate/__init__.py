"""The Gaussian process that stands in for an expensive simulator.

`fit` holds the verb, and `surrogate` the interface. The global surrogate is `stationary`: `search`
finds the `hyperparameters` of each `process`. `local/` holds the one that follows a posterior.
"""
