"""A calibration problem: the model, the measurement noise and the model discrepancy."""
