"""What the peers are asked to do. This file runs in their environment, without jaxcalib.

Each task sets up from arrays, and returns the call to be timed.
"""

import json
import statistics
import sys
import time

import numpy as np


def pyapprox_gain(matrix, sd, truths, normal, nodes):
    from pyapprox.expdesign.objective.factory import create_kl_oed_objective_from_data
    from pyapprox.util.backends.numpy import NumpyBkd

    variances = np.full(len(matrix), sd**2)
    outputs = matrix @ truths.T, matrix @ nodes.T
    objective = create_kl_oed_objective_from_data(variances, *outputs, normal.T.copy(), NumpyBkd())
    return lambda: -objective(np.ones((len(matrix), 1))).item()


def _pyro_linear(matrix, sd, dtype):
    import pyro
    import pyro.distributions as dist
    import torch

    torch.set_default_dtype(getattr(torch, str(dtype)))
    pyro.set_rng_seed(0)

    def model(design):
        zeros = torch.zeros((*design.shape[:-2], design.shape[-1]))
        theta = pyro.sample("theta", dist.Normal(zeros, 1.0).to_event(1))
        pyro.sample("y", dist.Normal((design @ theta[..., None])[..., 0], float(sd)).to_event(1))

    return model, torch.tensor(matrix, dtype=torch.get_default_dtype())


def pyro_nested(matrix, sd, count, dtype):
    from pyro.contrib.oed.eig import nmc_eig

    model, design = _pyro_linear(matrix, sd, dtype)
    return lambda: nmc_eig(model, design, "y", "theta", N=int(count), M=int(count)).item()


def pyro_variational(matrix, sd, kind, steps):
    """The marginal or the posterior bound, with a normal guide: here the exact family."""
    import pyro
    import pyro.distributions as dist
    import torch
    from pyro.contrib.oed.eig import marginal_eig, posterior_eig

    model, design = _pyro_linear(matrix, sd, "float64")
    n, p = matrix.shape

    def normal(mean):
        root = pyro.param("root", torch.eye(mean.shape[-1]), dist.constraints.lower_cholesky)
        return dist.MultivariateNormal(mean, scale_tril=root)

    def marginal_guide(design, observations, targets):
        pyro.sample("y", normal(torch.zeros(n)))

    def posterior_guide(seen, design, observations, targets):
        pyro.sample("theta", normal(seen["y"] @ pyro.param("gain", torch.zeros(n, p))))

    def call():
        pyro.clear_param_store()
        options = {"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.03}}
        optimiser = pyro.optim.ExponentialLR(options | {"gamma": 0.01 ** (1 / int(steps))})
        sizes = {"num_samples": 128, "num_steps": int(steps), "final_num_samples": 20_000}
        if kind == "marginal":
            return marginal_eig(
                model, design, "y", "theta", guide=marginal_guide, optim=optimiser, **sizes
            ).item()
        left = posterior_eig(
            model, design, "y", "theta", guide=posterior_guide, optim=optimiser, eig=False, **sizes
        )
        return p / 2 * np.log(2 * np.pi * np.e) - left.item()

    return call


def emcee_ess(x, theta, outputs, field, y, sd, start):
    """The effective sample size of emcee on the plug-in posterior of a scikit-learn process."""
    import emcee
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import ConstantKernel, Matern

    kernel = ConstantKernel() * Matern([0.2, 2.0], nu=2.5)
    process = GaussianProcessRegressor(kernel, normalize_y=True).fit(np.hstack([x, theta]), outputs)

    def log_density(values):
        if not 5 <= values[0] <= 15:
            return -np.inf
        mean = process.predict(np.column_stack([field, np.full(len(field), values[0])]))
        return -0.5 * (((y - mean) / sd) ** 2).sum()

    def call():
        sampler = emcee.EnsembleSampler(16, 1, log_density)
        sampler.run_mcmc(start + 0.01 * np.random.default_rng(0).normal(size=(16, 1)), 2000)
        return 16 * 1800 / sampler.get_autocorr_time(discard=200, quiet=True)[0]

    return call


def _scored(predict, test_y):
    """The error of predictions, and the coverage of their 95% bands."""
    mean, variance = (np.ravel(part) for part in predict())
    errors = mean - test_y
    return [np.sqrt(np.mean(errors**2)), np.mean(np.abs(errors) <= 1.96 * np.sqrt(variance))]


def sklearn_fit(x, y, test_x, test_y):
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

    def predict():
        shape = Matern(np.ones(x.shape[1]), (1e-2, 1e5), nu=2.5)
        kernel = ConstantKernel(1, (1e-3, 1e8)) * shape + WhiteKernel(1e-6, (1e-10, 1))
        process = GaussianProcessRegressor(kernel, normalize_y=True).fit(x, y)
        mean, sd = process.predict(test_x, return_std=True)
        return mean, sd**2

    return lambda: _scored(predict, test_y)


def smt_fit(x, y, test_x, test_y):
    from smt.surrogate_models import KRG

    def predict():
        model = KRG(corr="matern52", print_global=False, n_start=1)
        model.set_training_values(x, y)
        model.train()
        return model.predict_values(test_x), model.predict_variances(test_x)

    return lambda: _scored(predict, test_y)


def openturns_fit(x, y, test_x, test_y):
    import openturns as ot

    def predict():
        kernel, basis = ot.MaternModel([1.0] * x.shape[1], 2.5), ot.ConstantBasisFactory(x.shape[1])
        fitter = ot.GaussianProcessFitter(x, y[:, None], kernel, basis.build())
        fitter.run()
        regression = ot.GaussianProcessRegression(fitter.getResult())
        regression.run()
        result, points = regression.getResult(), ot.Sample(test_x)
        spread = ot.GaussianProcessConditionalCovariance(result)
        return result.getMetaModel()(points), spread.getConditionalMarginalVariance(points)

    return lambda: _scored(predict, test_y)


def botorch_fit(x, y, test_x, test_y):
    import torch
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from gpytorch.mlls import ExactMarginalLogLikelihood

    def predict():
        model = SingleTaskGP(torch.tensor(x), torch.tensor(y[:, None]))
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        with torch.no_grad():
            found = model.posterior(torch.tensor(test_x), observation_noise=True)
            return found.mean.numpy(), found.variance.numpy()

    return lambda: _scored(predict, test_y)


def surmise_ess(theta, outputs, y, variance):
    """The draws of surmise's tempered sampler on its principal-component process, fit included."""
    from surmise import set_RNG
    from surmise.calibration import calibrator
    from surmise.emulation import emulator

    set_RNG(np.random.default_rng(0))
    low, high, x = theta.min(axis=0), theta.max(axis=0), np.arange(len(y))[:, None]

    class Uniform:
        @staticmethod
        def lpdf(rows):
            inside = ((rows >= low) & (rows <= high)).all(axis=1, keepdims=True)
            return np.where(inside, 0.0, -np.inf)

        @staticmethod
        def rnd(count):
            return np.random.default_rng(0).uniform(low, high, (count, len(low)))

    def call():
        fitted = emulator(x=x, theta=theta, f=outputs.T, method="PCGP")
        sizes = {"nSamples": 6400, "nTemperatures": 32, "nChains": 16, "samplesPerChain": 400}
        options = {"sampler": "PTLMC", "theta0": None, "maxTemperature": 30, "verbose": False}
        found = calibrator(x, y, variance, Uniform, sizes | options, fitted)
        return found.info["thetarnd"].reshape(16, 400, -1).tolist()

    return call


if __name__ == "__main__":
    task, inputs, repeats = sys.argv[1:]
    call, times = globals()[task](**np.load(inputs)), []
    for _ in range(int(repeats) + 1):
        begun = time.perf_counter()
        value = call()
        times.append(time.perf_counter() - begun)
    print(json.dumps([value, times[0], statistics.median(times[1:] or times)]))
