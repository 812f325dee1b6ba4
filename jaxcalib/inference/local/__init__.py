"""The posterior of a calibration loop, whose surrogate is refitted where that posterior lies.

setting      the problem and the runs, as NumPy arrays
fitting      weights the runs, and fits a global and a local process to them
field        a process's mean and frozen covariance at the field points
sampler      finds the modes of its posterior, and samples it by SMC
hamiltonian  samples it by gradients instead, among many parameters
fitted       a process together with its posterior
conclusion   the final draws, their checks and the surrogate
"""
