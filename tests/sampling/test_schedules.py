"""Schedules as values, and the chains of networks that see sigma."""

import math
from dataclasses import FrozenInstanceError, replace
from functools import partial

import numpy as np
import pytest
import torch

import ncsn_fast
from ncsn_fast import Schedule, Start, Step
from testbed.accuracy import error
from tests.helpers import GPU_OR_CPU, tiny
from tests.sigma_models import DEVIATION, MEAN, gaussian, noise_of, small_ncsnpp

draw = partial(ncsn_fast.sample, seed=0, clamp=False)
TOLERANCE = 1e-4 if GPU_OR_CPU.type == "cpu" else 2e-2


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"snr": 0.1}, {}),
        ({"snr": 0.1}, {"steps_per_level": 2, "evaluations": 450}),
        ({"variance": "large"}, {}),
        ({"variance": "small"}, {}),
        ({}, {"method": "fast"}),
        ({}, {"method": "langevin", "steps_per_level": 3, "step_size": 4e-5}),
    ],
    ids=str,
)
def test_each_method_draws_from_a_known_distribution(settings, options):
    x = draw(gaussian(**settings), 8, **options)
    assert x.mean().item() == pytest.approx(MEAN, abs=0.01)
    assert x.std().item() == pytest.approx(DEVIATION, rel=0.05)


def test_fast_converges_to_the_solution_of_the_ode():
    start = 50 * next(noise_of(0, 0, (1, 32, 32)))
    # The ODE scales the distance from the mean with the deviation, and the last step denoises.
    exact = MEAN + (start - MEAN) * DEVIATION**2 / math.hypot(DEVIATION, 50) / math.hypot(
        DEVIATION, 0.01
    )
    errors = [
        error(draw(gaussian(), 1, method="fast", evaluations=count) - MEAN, exact - MEAN)
        for count in (20, 40, 160)
    ]
    assert errors[0] < 0.02
    assert errors[2] < errors[1] < errors[0] / 3
    assert errors[2] < 1e-3


@pytest.mark.parametrize("method", ["predictor_corrector", "ancestral", "fast"])
def test_an_image_depends_on_its_seed_alone(method):
    run = partial(draw, small_ncsnpp(), method=method, evaluations=6)
    together = run(3)
    assert error(run(2, first=1, batch_size=1), together[1:]) < TOLERANCE
    assert error(run(3, backend="torch", device="cpu"), together) < TOLERANCE


@pytest.mark.parametrize("make", [tiny, small_ncsnpp])
def test_a_schedule_is_a_value(make):
    model = make()
    schedule = ncsn_fast.make_schedule(model, method="fast", evaluations=5)
    assert schedule == ncsn_fast.make_schedule(model, method="fast", evaluations=5)
    assert torch.equal(
        draw(model, 1, schedule=schedule), draw(model, 1, method="fast", evaluations=5)
    )
    with pytest.raises(FrozenInstanceError):
        schedule.steps = ()
    with pytest.raises(ValueError, match="method= is no option"):
        draw(model, 1, schedule=schedule, method="fast")


@pytest.mark.parametrize("make", [tiny, small_ncsnpp])
@torch.no_grad()
def test_a_schedule_of_ones_own_and_what_its_callback_sees(make):
    model, seen = make(), []
    high, low = model.sigmas[[1, -1]].tolist()
    steps = [Step(high, 0.3, 0.2, adapts=True), Step(low, 1e-4, keep=0.5, denoised=(0.25, 0.5))]
    schedule = Schedule(steps, Start(0.5, 2), clip=(0, 1))
    found = draw(model, 1, schedule=schedule, callback=lambda x, info: seen.append(info))

    def score(x, level):
        return model(x, level if make is tiny else model.sigmas[level])

    noise = noise_of(0, 0, model.sampling.shape)
    start, z = 0.5 + 2 * next(noise), next(noise)
    first = score(start, 1)
    ratio, denoised = z.norm() / first.norm(), start + high**2 * first
    x = start + 0.3 * ratio**2 * first + 0.2 * ratio * z
    last = score(x, len(model.sigmas) - 1)
    expected = x / 2 + 1e-4 * last + (x + low**2 * last).clamp(0, 1) / 4 + denoised.clamp(0, 1) / 2
    assert error(found, expected) < TOLERANCE
    assert [info.level for info in seen] == [1, len(model.sigmas) - 1]
    assert error(seen[0].score, first) < TOLERANCE > error(seen[0].denoised, denoised)
    assert seen[0].step_size.item() == pytest.approx(0.3 * ratio.item() ** 2, rel=TOLERANCE)


def test_a_chain_starts_part_way_down_from_an_image():
    image, model = torch.full((1, 32, 32), 0.9), gaussian(variance="large")
    sigma = model.sigmas[145].item()
    x = draw(model, 8, init=image, start_sigma=1.02 * sigma)
    share = DEVIATION**2 / (DEVIATION**2 + sigma**2)  # of the image, in the posterior's mean
    assert x.mean().item() == pytest.approx(MEAN + share * (0.9 - MEAN), abs=0.01)
    assert x.std().item() ** 2 == pytest.approx((share + share**2) * sigma**2, rel=0.1)
    lower = ncsn_fast.make_schedule(tiny(), start_sigma=1)
    assert lower.steps == ncsn_fast.make_schedule(tiny()).steps[2:]
    fast = partial(ncsn_fast.make_schedule, ncsn_fast.load("fashion"), method="fast")
    assert len(fast(start_sigma=1).steps) < len(fast(start_sigma=5).steps) < len(fast().steps)
    assert lower.start == Start(None, lower.steps[0].sigma)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (tiny, {"schedule": Schedule([Step(0.77, 0.1)])}, "none of the model's noise levels"),
        (tiny, {"method": "ancestral"}, "choose from"),
        (tiny, {"snr": 0.1}, "snr= is no option"),
        (gaussian, {"schedule": Schedule([Step(99, 0.1)])}, "outside the model's range"),
        (gaussian, {"method": "fast", "sigmas": [5, 1e-3]}, "outside the model's range"),
        (gaussian, {"method": "fast", "step_size": 1e-5}, "step_size= is no option"),
        (gaussian, {"method": "fast", "start_sigma": 1}, "pass init="),
        (gaussian, {"method": "fast", "start_sigma": 1e-3}, "under the lowest"),
        (gaussian, {"method": "ancestral", "evaluations": 201}, "under 201"),
    ],
)
def test_refusals(make, options, message):
    with pytest.raises(ValueError, match=message):
        draw(make(), 1, **options)


@pytest.mark.parametrize(
    "steps", [[], [Step(0)], [Step(1, math.nan)], [Step(1, denoised=(1,) * 4)]]
)
def test_a_schedule_that_cannot_run_is_refused(steps):
    with pytest.raises(ValueError, match="step"):
        Schedule(steps)


@pytest.mark.parametrize("method", ["predictor_corrector", "ancestral", "fast"])
def test_editing(method):
    model = gaussian(40, snr=0.16)
    ends = ncsn_fast.sample(model, 2, seed=0, method=method)
    path = ncsn_fast.interpolate(model, 5, seed=0, method=method)
    assert error(path[[0, -1]], ends) < 0.02
    assert (path.diff(dim=0).flatten(1).norm(dim=1) < 0.4 * (ends[0] - ends[1]).norm()).all()
    known = torch.arange(32) < 16
    completed = ncsn_fast.inpaint(model, ends.flip(0), known, seed=0, method=method)
    assert torch.equal(completed[..., :16], ends.flip(0)[..., :16])
    assert completed[..., 16:].std().item() == pytest.approx(DEVIATION, rel=0.2)


class SharedBrightness(torch.nn.Module):
    """The score of images whose pixels are all one normal number, of mean 0.5 and deviation 0.2."""

    def forward(self, x, sigma):
        sigma, mean = sigma.view(-1, 1, 1, 1), x.mean((1, 2, 3), keepdim=True)
        return (mean - x) / sigma**2 + (0.5 - mean) / (sigma**2 + 0.04 * x[0].numel())


def test_a_hole_adapts_to_the_known_pixels_with_the_fast_method():
    model, known = gaussian(), torch.arange(8) < 4
    model.network = SharedBrightness()
    filled = ncsn_fast.inpaint(model, torch.full((32, 1, 8, 8), 0.75), known, seed=0, method="fast")
    assert filled[..., 4:].mean().item() == pytest.approx(0.75, abs=0.01)


def test_a_schedule_takes_plain_values_and_an_edited_sigma():
    model = tiny()
    steps = [ncsn_fast.make_schedule(model).steps[0]._replace(sigma=model.sigmas[1].item())]
    assert Schedule(steps).levels(model.sigmas, must_match=True).tolist() == [1]
    plain = Schedule([Step(1, denoised=np.ones(2))], (0, 2), np.array([0, 1]))
    assert plain == Schedule([Step(1, denoised=(1.0, 1.0))], Start(0, 2), (0.0, 1.0))
    for steps, clip in (([Step(1, 0.1)], (0, 1)), (plain.steps, (1, 0))):
        with pytest.raises(ValueError, match="clip"):
            Schedule(steps, clip=clip)


@pytest.mark.slow
def test_the_history_survives_a_repeat_in_a_wider_precision():
    model = small_ncsnpp()
    schedule = ncsn_fast.make_schedule(model, method="fast", evaluations=6)
    loud = replace(schedule, start=Start(0, 1e5))  # past the range of fp16
    run = partial(draw, model, 2, schedule=loud, backend="torch", device="cpu")
    with pytest.warns(ncsn_fast.FallbackWarning):
        assert error(run(precision="fp16"), run(precision="fp32")) < 5e-3
