from jaxcalib.data import Observations, Runs
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior
from jaxcalib.space.filling import *
from jaxcalib.surrogate.fit import fit_surrogate
from jaxcalib.problem import Problem
