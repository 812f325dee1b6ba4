"""The posterior of a surrogate that follows it."""
