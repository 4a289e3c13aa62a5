"""A multistep solver of the probability-flow ODE, dx/dsigma = (x - D(x, sigma)) / sigma.

From sigma to s the exact solution is (s / sigma) x plus a weighted mean of the denoised image D
along the way. Each step predicts that mean from a line through the last two D, as DPM-Solver++ does
(arXiv:2211.01095). It also corrects the step before from a parabola through the last three, as
UniPC does (arXiv:2302.04867). Both are linear in the D, so they make one row of a schedule.
"""

import numpy as np

from ncsn_fast.sampling.schedule import Step

EVALUATIONS = 20
# These are for data in [0, 1]. docs/quality.md says how they were chosen.
DENSEST_SIGMA, LOG_SIGMA_SPREAD = 0.35, 2.75
SMOOTH_BELOW = 0.1  # D is interpolated in sigma below this, and in log(sigma) above
QUADRATURE_POINTS = 16


def solver_steps(top: float, bottom: float, count: int, unit: float) -> list[Step]:
    """`count` steps from sigma `top` to `bottom`, for data whose range is `unit` wide.

    The last step goes to the denoised image.
    """
    sigmas = _spaced(top / unit, bottom / unit, count)
    steps, predicted = [], np.zeros(0)
    for n in range(count - 1):
        known, keep = sigmas[n::-1], sigmas[n + 1] / sigmas[n]  # the latest first
        weights = np.zeros(min(n + 1, 3))
        if n:
            weights += keep * _weights(known[:3], known[1], known[0])
            weights[1:] -= keep * predicted
        predicted = _weights(known[:2], known[0], sigmas[n + 1])
        weights[:2] += predicted
        steps.append(Step(float(unit * known[0]), keep=float(keep), denoised=(*weights.tolist(),)))
    return [*steps, Step(bottom, keep=0.0, denoised=(1.0,))]


def _spaced(top: float, bottom: float, count: int) -> np.ndarray:
    """Space `count` sigmas at even quantiles of a Cauchy distribution of log(sigma).

    They are densest where the picture forms.
    """
    first, last = np.arctan(np.log(np.array([top, bottom]) / DENSEST_SIGMA) / LOG_SIGMA_SPREAD)
    angles = np.linspace(first, last, count)
    return DENSEST_SIGMA * np.exp(LOG_SIGMA_SPREAD * np.tan(angles))


def _weights(nodes: np.ndarray, start: float, end: float) -> np.ndarray:
    """The weight of D at each of the sigmas `nodes`, in the step from `start` to `end`.

    The step integrates the polynomial through those values of D.
    """

    def powers(sigmas: np.ndarray) -> np.ndarray:
        places = np.arcsinh(sigmas / SMOOTH_BELOW) - np.arcsinh(start / SMOOTH_BELOW)
        return np.vander(places, len(nodes))

    # With u = end / sigma, the weighted mean is the integral of D over u from end / start to 1.
    points, shares = np.polynomial.legendre.leggauss(QUADRATURE_POINTS)
    half = (1 - end / start) / 2
    integrals = half * shares @ powers(end / (1 - half + half * points))
    return np.linalg.solve(powers(nodes).T, integrals)
