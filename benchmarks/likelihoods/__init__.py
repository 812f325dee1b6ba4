"""The likelihoods' accuracy, calibration and speed. Each module says how to run it."""
