"""Ten calibrations on which nothing is tuned. Their simulators are NumPy only.

python -m benchmarks.unseen [theis ...]    computes and stores the exact posteriors of 20 seeds

Truths come from the whole prior and errors are independent, so an exact posterior's 95% intervals
cover the truth 95% of the time.
"""

import sys
import time
import zlib

import numpy as np
from scipy.special import erfc, exp1, expit

from benchmarks.suite import LOG, Case, ControlledCase, exact

SEEDS = range(20)


class PriorTruths(Case):
    """A case whose truths are drawn from its whole prior."""

    def data(self, seed):
        """A truth from the prior, in unit coordinates, and its measurements."""
        rng = np.random.default_rng([seed, zlib.crc32(" ".join(self.ranges).encode())])
        truth = rng.random(self.p)
        clean = self.batch(self.theta(truth))[0]
        return truth, clean + self.sd * rng.normal(size=clean.shape)


class ControlledPriorTruths(PriorTruths, ControlledCase):
    """Truths from the prior, for a simulator that is run at one field point at a time."""


def controlled(ranges, run, sd, controls, points):
    points = np.array(points, float).reshape(len(points), len(controls))

    def batch(theta):
        return np.column_stack([run(x, theta) for x in points])

    return ControlledPriorTruths(ranges, batch, sd, controls, points, run)


def conduction(theta):
    """Two thermocouples in a thick wall whose face is heated from time 0 until a cut-off."""
    conductivity, capacity, cutoff, ambient = theta.T[..., None]
    depth, t = (g.ravel() for g in np.meshgrid([0.005, 0.02], np.linspace(15, 600, 20)))

    def rise(age):
        reach = 2 * np.sqrt(conductivity / (1e6 * capacity) * np.maximum(age, 1e-9))
        z = depth / reach
        return 5e3 / conductivity * (reach * np.exp(-(z**2)) / np.sqrt(np.pi) - depth * erfc(z))

    return ambient + rise(t) - rise(t - cutoff)


def theis(theta):
    """Drawdown in a pumping test near a partly sealing fault, which an image well stands for."""
    transmissivity, storativity, image, reflection = theta.T[..., None]
    argument = storativity / (4 * transmissivity * np.geomspace(0.002, 3, 20))
    wells = exp1(30**2 * argument) + reflection * exp1(image**2 * argument)
    return 800 / (4 * np.pi * transmissivity) * wells


def peaks(theta):
    """Two overlapping pseudo-Voigt lines on a flat background, in 100 channels."""
    height1, centre1, width1, height2, centre2, width2, lorentzian, floor = theta.T[..., None]

    def line(centre, width):
        square = ((np.linspace(0, 10, 100) - centre) / width) ** 2
        return lorentzian / (1 + square) + (1 - lorentzian) * np.exp2(-square)

    return floor + height1 * line(centre1, width1) + height2 * line(centre2, width2)


def battery(theta):
    """A cell's voltage through three half-hour pulses of 1 A, with rests: a Thevenin circuit."""
    capacity, ohmic, polarisation, relaxation, charge, knee = theta.T
    drop, voltages, kept = 0 * ohmic, [], np.exp(-1 / relaxation)
    for minute in range(150):
        current = float(minute % 50 < 30)
        charge = charge - current / (60 * capacity)
        drop = kept * drop + (1 - kept) * current * polarisation
        open_circuit = 3.4 + 0.5 * charge + 0.3 * charge**3 - 0.6 * np.exp(-knee * charge)
        voltages.append(open_circuit - current * ohmic - drop)
    return np.column_stack(voltages)


def tension(theta):
    """Stress in MPa in a tensile test: elastic, then yield with Voce and linear hardening."""
    modulus, strength, saturation, rate, hardening = theta.T[..., None]
    strain = np.geomspace(3e-4, 0.15, 40)
    plastic = np.maximum(strain - strength / (1e3 * modulus), 0)
    flow = strength - saturation * np.expm1(-rate * plastic) + hardening * plastic
    return np.minimum(1e3 * modulus * strain, flow)


def tanks(theta):
    """The step response of two lags in series, with dead time. Swapping them gives two modes."""
    gain, first, second, delay = theta.T[..., None]
    t = np.maximum(np.linspace(1, 100, 60) - delay, 0)
    left = first * np.exp(-t / first) - second * np.exp(-t / second)
    return gain * (1 - left / (first - second + 1e-12))


def magnetometer(theta):
    """The field along a survey line near a buried pole. Either side of the line gives a mode."""
    along, across, strength, background = theta.T[..., None]
    squares = (np.linspace(-15, 15, 31) - along) ** 2 + across**2 + 2.0**2
    return background + strength * 2.0 / squares**1.5


def catalyst(x, theta):
    """The log of a Langmuir-Hinshelwood rate, at a temperature and a partial pressure."""
    (kelvin, pressure), (rate, energy, adsorption, heat) = x, theta.T
    cold = (1 / kelvin - 1 / 550) / 8.314e-3
    covered = adsorption * np.exp(heat * cold) * pressure
    return np.log(rate * covered / (1 + covered) ** 2) - energy * cold


def isolator(x, theta):
    """The log gain and the phase lag of a mass on a damped spring, at one frequency."""
    mass, stiffness, damping = theta.T
    angular = 2 * np.pi * x[0]
    impedance = 1e3 * stiffness - mass * angular**2 + 1j * damping * angular
    return np.column_stack([-np.log(np.abs(impedance)), np.angle(impedance)])


def bearing(x, theta):
    """A journal bearing's friction coefficient, at a speed and a load: a Stribeck curve."""
    (speed, load), (boundary, transition, sharpness, viscous, exponent) = x, theta.T
    contact = expit(-sharpness * np.log(speed / load / transition))
    return boundary * contact + viscous * (speed / load / 300) ** exponent


# fmt: off
UNSEEN = {
    "conduction": PriorTruths(
        {"conductivity": (0.5, 5, LOG), "capacity": (1, 4), "cutoff": (150, 400),
         "ambient": (15, 25)},
        conduction, 0.4),
    "theis": PriorTruths(
        {"transmissivity": (50, 1000, LOG), "storativity": (1e-4, 3e-3, LOG),
         "image": (150, 1000, LOG), "reflection": (0, 1)},
        theis, 0.04),
    "peaks": PriorTruths(
        {"height1": (1, 5), "centre1": (3, 4.8), "width1": (0.4, 1.2), "height2": (1, 5),
         "centre2": (5.5, 7), "width2": (0.4, 1.2), "lorentzian": (0, 1), "floor": (0, 1)},
        peaks, 0.08),
    "battery": PriorTruths(
        {"capacity": (1.9, 3), "ohmic": (0.02, 0.15, LOG), "polarisation": (0.01, 0.1, LOG),
         "relaxation": (1.5, 20, LOG), "charge": (0.85, 1), "knee": (5, 20, LOG)},
        battery, 0.005),
    "tension": PriorTruths(
        {"modulus": (60, 220), "strength": (150, 600), "saturation": (50, 400),
         "rate": (10, 100, LOG), "hardening": (100, 1500, LOG)},
        tension, 5.0),
    "tanks": PriorTruths(
        {"gain": (0.5, 3), "first": (2, 40, LOG), "second": (2, 40, LOG), "delay": (0, 10)},
        tanks, 0.015),
    "magnetometer": PriorTruths(
        {"along": (-8, 8), "across": (-6, 6), "strength": (500, 5000, LOG),
         "background": (-20, 20)},
        magnetometer, 1.5),
    "catalyst": controlled(
        {"rate": (0.1, 10, LOG), "energy": (50, 140), "adsorption": (0.1, 5, LOG),
         "heat": (10, 70)},
        catalyst, 0.08, {"kelvin": (500, 600), "pressure": (0.2, 10, LOG)},
        [(kelvin, pressure) for kelvin in (500, 550, 600) for pressure in (0.2, 1.5, 10)]),
    "isolator": controlled(
        {"mass": (5, 20), "stiffness": (10, 100, LOG), "damping": (100, 800, LOG)},
        isolator, 0.05, {"hertz": (2, 30, LOG)}, [2, 5, 9, 15, 30]),
    "bearing": controlled(
        {"boundary": (0.06, 0.16), "transition": (10, 80, LOG), "sharpness": (1, 3),
         "viscous": (0.005, 0.03, LOG), "exponent": (0.5, 1)},
        bearing, 0.002, {"speed": (10, 1500, LOG), "load": (1, 4)},
        [(speed, load) for speed in (10, 30, 80, 200, 600, 1500) for load in (1, 4)]),
}
# fmt: on

if __name__ == "__main__":
    for name in sys.argv[1:] or UNSEEN:
        start = time.process_time()
        for seed in SEEDS:
            exact(name, UNSEEN[name], seed)
        print(f"{name}: {time.process_time() - start:.0f} s", flush=True)
