"""The Gaussian process that stands in for an expensive simulator."""
