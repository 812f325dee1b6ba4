"""A calibration problem: the model, the likelihood and the model discrepancy."""
