from jaxcalib.data import Observations, Runs
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior
from jaxcalib.space.filling import *
from jaxcalib.surrogate.fit import fit_surrogate
from jaxcalib.problem import Problem
from jaxcalib.black_box import black_box
from jaxcalib.model import Model
from jaxcalib.inference.sample import *
from jaxcalib.inference.density import log_posterior, numpyro_model
from jaxcalib.design import criteria
from jaxcalib.design.objective import design_objective
from jaxcalib.design.score import score_design, compare_designs
from jaxcalib.design.optimize import optimize_design, gain_curve
from jaxcalib.acquisition import rules
from jaxcalib.acquisition.propose import propose_runs
from jaxcalib.loops.calibrate import calibrate
from jaxcalib import examples
