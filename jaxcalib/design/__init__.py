"""Where to measure: criteria for physical designs, their estimators, and searches."""
