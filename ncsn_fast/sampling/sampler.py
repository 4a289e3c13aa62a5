"""`sample`: settle the options, then run the chains chunk by chunk."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ncsn_fast.arguments import check_flags, passed_on, refuse_options, whole_number
from ncsn_fast.backends import philox
from ncsn_fast.backends.choice import choose
from ncsn_fast.data.arrays import channels_as_complex, complex_as_channels
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.model import convolutions
from ncsn_fast.models.settings import Ladder
from ncsn_fast.models.sigma_network import check_in_range
from ncsn_fast.names import BackendName, Method, Precision
from ncsn_fast.progress import images_bar, showing_setup
from ncsn_fast.runtime.chunks import in_chunks
from ncsn_fast.runtime.registry import known_module
from ncsn_fast.sampling.chain import Callback, Chain
from ncsn_fast.sampling.methods import make_schedule
from ncsn_fast.sampling.module_score import ModuleScore
from ncsn_fast.sampling.resolved_model import Model, ResolvedModel, resolve_model
from ncsn_fast.sampling.schedule import Schedule
from ncsn_fast.sampling.steppers import FunctionSteppers, FusedSteppers, Steppers

LIKELY_ONE_CHUNK = 64  # images; recording that batch first saves a recording of another

Known = Callable[[Sequence[int]], Tensor]


def sample(
    model: Model,
    n: int,
    *,
    seed: int | None = None,
    first: int = 0,
    method: Method | None = None,
    evaluations: int | None = None,
    steps_per_level: int | None = None,
    step_size: float | None = None,
    denoise: bool | None = None,
    snr: float | None = None,
    sigmas: Ladder | None = None,
    schedule: Schedule | None = None,
    init: Tensor | None = None,
    start_sigma: float | None = None,
    shape: Sequence[int] | None = None,
    clamp: bool | None = None,
    callback: Callback | None = None,
    batch_size: int | None = None,
    precision: Precision | None = None,
    backend: BackendName | None = None,
    device: torch.device | str | None = None,
    progress: bool | None = None,
) -> Tensor:
    """Draw n images from a model.

    With no options this runs the sampler that was published with the checkpoint, on the best device
    present. An option that is left out takes the model's own value.

    Args:
        model: A result of `load` or `train`, anything that `load` reads, or an NCSN or NCSNv2
            module from the official code or a fork. Any other module or function
            `score(x, labels)` also needs `sigmas`, `shape`, `steps_per_level` and `step_size`.
        n: The number of images.
        seed: From 0 to 2^64 - 1. By default it is drawn from torch's generator.
        first: The index of the first image. Image `first + k` of a seed gets the same noise
            whatever `n` and the batch size are.
        method: The sampler. `"fast"` needs far fewer evaluations than the published one.
            NCSN and NCSNv2 also take `"langevin"` (their default) and `"consistent"`.
            NCSN++ defaults to `"predictor_corrector"`, and DDPM to `"ancestral"`.
        evaluations: How often the network runs for each image, for any method but `"langevin"`.
        steps_per_level: The number of Langevin steps at each noise level.
        step_size: The size of a Langevin step at the lowest noise level (the official `step_lr`).
        denoise: Whether a Langevin chain ends with a step that removes the remaining noise.
        snr: The signal-to-noise ratio of the predictor-corrector sampler's Langevin steps.
        sigmas: The noise levels, from the highest to the lowest. NCSN needs as many as it was
            trained with. Other levels than the model's get a step size of their own.
        schedule: Every step of the chain, in place of `method` and its options.
        init: One starting image or n of them, in the data's units, in place of noise.
        start_sigma: Adds this much noise to `init`, and runs only the rest of the chain. It is
            rounded down to a noise level.
        shape: `(C, H, W)` or `(H, W)`, if it is not the model's own.
        clamp: Whether to clamp the result to the data's range. That is the default for pictures,
            which have 1 or 3 channels and values in [0, 1].
        callback: `callback(x, info)` gets a copy of a batch's state and a `StepInfo` after each
            step. It may change `x` in place, or return a new state.
        batch_size: The most images that the network takes at once. By default it is sized to the
            device. It is halved if memory runs out.
        precision: `"fp32"` by default on a CPU. On a GPU it is `"fp16"`, unless you have switched
            cuDNN's TF32 off. `"fp8"` needs an Ada, Hopper or later card.
        backend: The kernels that run the network. The default is the fastest for the device.
        device: Where the network runs. The default is the model's GPU, or else the best present.
        progress: Whether to show a progress bar. The default is to do so on terminals only.

    Returns:
        The images `[n, C, H, W]`, on the CPU. They are float32, and in [0, 1] for pictures. A model
        of other data gives them in that data's units, and complex if it was.

    Raises:
        FloatingPointError: The chain diverged.
    """
    options = passed_on(locals(), "model", "n", "first", "init", "progress")
    n, first = whole_number("n", n), whole_number("first", first)
    if init is not None:
        init = complex_as_channels(torch.as_tensor(init))
        if shape is None:
            options["shape"] = init.shape[-3:] if init.ndim > 2 else init.shape[1:]
    sampler = Sampler(model, n, **options)
    return sampler.collect(range(first, first + n), init=init, progress=progress)


class Sampler:
    """A model with every option settled. See `sample` for their meaning.

    `count` is how many images are likely to be asked for.
    """

    def __init__(
        self,
        model: Model | ResolvedModel,
        count: int = 1,
        /,
        *,
        seed: int | None = None,
        schedule: Schedule | None = None,
        sigmas: Ladder | None = None,
        shape: Sequence[int] | None = None,
        clamp: bool | None = None,
        batch_size: int | None = None,
        precision: Precision | None = None,
        backend: BackendName | None = None,
        device: torch.device | str | None = None,
        callback: Callback | None = None,
        **method_options: Any,
    ) -> None:
        check_flags(clamp=clamp)
        self.resolved = resolved = resolve_model(model)
        if schedule is None:
            schedule = make_schedule(resolved, sigmas=sigmas, shape=shape, **method_options)
        elif not isinstance(schedule, Schedule):
            raise TypeError(f"schedule is a Schedule, not {type(schedule).__name__}")
        else:
            refuse_options("a chain whose schedule= is given", **method_options)
        ladder = resolved.ladder(schedule.sigmas if sigmas is None else sigmas)
        self.schedule, self.shape, self.space = schedule, resolved.shape(shape), resolved.space
        self.levels = schedule.levels(ladder, must_match=not resolved.sees_sigma)
        if resolved.sees_sigma:
            used = ladder.new_tensor([step.sigma for step in schedule.steps])
            check_in_range("the schedule's sigma", used, resolved.ladder(None))
        self.is_picture = resolved.draws_pictures(self.shape)
        self.is_complex = bool(resolved.sampling.is_complex)
        self.clamp = self.is_picture if clamp is None else clamp
        self.batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        self.callback = callback
        self.seed = philox.settled_seed(seed)

        backend = backend or resolved.backend
        self.asked_precision = precision or resolved.precision
        self.choice = choose(
            resolved.device_for(device, backend, sigmas), backend, self.asked_precision
        )
        self.divisors: Tensor | None = None  # of the network's output, by level
        self.steppers: Steppers = FunctionSteppers(resolved.score, self.choice, self.shape)
        if isinstance(resolved.score, nn.Module):
            self._compile(resolved.score, ladder, count if 0 < count <= LIKELY_ONE_CHUNK else 1)

    def _compile(self, module: nn.Module, ladder: Tensor, batch: int) -> None:
        """Use the fused kernels, unless the module cannot be recorded or has nothing to fuse."""
        if architecture := self.resolved.architecture:
            architecture.check_shape(self.shape)
        named_after = architecture if isinstance(architecture, Architecture) else None
        score = ModuleScore(module, named_after, (batch, *self.shape), self.choice.device)
        self.divisors = score.divisors(ladder)
        if plan := score.first_plan:
            valid = plan.index_ranges.get(plan.inputs[1], range(len(ladder)))
            if len(ladder) > (levels := valid.stop):
                raise ValueError(f"sigmas has {len(ladder)} levels, but the weights have {levels}")
            label = ladder[-1].item() if self.resolved.sees_sigma else len(ladder) - 1
            self.steppers = FusedSteppers(score, plan, self.choice, label)
            return
        if score.refusal and convolutions(module):
            known_module(module).warn_of_plain_pytorch(score.refusal)
        weight = next(module.parameters(), None)
        if weight is not None and weight.device != self.choice.device:
            self.choice = self.steppers.choice = choose(weight.device, None, None)

    def changed(self, schedule: Schedule, callback: Callback | None) -> "Sampler":
        """Copy the sampler, with another callback and schedule. The sigmas must be the same."""
        other = copy.copy(self)
        other.schedule, other.callback = schedule, callback
        return other

    @property
    def key(self) -> Tensor:
        return philox.key_of(self.seed)

    @property
    def result_like(self) -> Tensor:
        """An empty batch with the dtype and image shape that `chunks` yields."""
        return self._as_result(torch.empty(0, *self.shape, dtype=torch.float32, device="cpu"))

    def collect(self, indices: Sequence[int], **options: Any) -> Tensor:
        """All that `chunks` yields, as one tensor."""
        check_fits_memory(len(indices), self.shape)
        images = self.result_like.new_empty(len(indices), *self.result_like.shape[1:])
        for part, chunk in self.chunks(indices, **options):
            images[part] = chunk
        return images

    def chunks(
        self,
        indices: Sequence[int],
        *,
        init: Tensor | None = None,
        known: Known | None = None,
        progress: bool | None = None,
    ) -> Iterator[tuple[slice, Tensor]]:
        """Draw these images, and yield each chunk's slice of `indices` with its images on the CPU.

        `known` gives the pixels to impose on the images with these indices, NaN where free.
        """
        count, steps = len(indices), len(self.schedule.steps)
        starts = None if init is None else self._checked_init(init, count)
        unit = self.space.unit if self.resolved.architecture else None
        start, labels = self.schedule.start, None if self.resolved.sees_sigma else self.levels
        if start and start.mean is None and starts is None:
            raise ValueError("pass init=, the images that this chain starts part-way down from")
        rows = self.schedule.rows(
            labels, 1 if self.divisors is None else self.divisors[self.levels]
        )
        chain = Chain(
            self.steppers, self.schedule, self.levels, rows, unit, self.key, self.callback
        )
        bar = images_bar(progress, count)

        def run_chunk(part: slice) -> Tensor:
            chosen = torch.tensor(indices[part], device="cpu")
            x = self._first_state(chosen, None if starts is None else self._to_chain(starts[part]))
            given = None if known is None else known(indices[part])
            imposed = None if given is None else self._to_chain(given)
            if imposed is not None:
                sigma = self.schedule.steps[0].sigma
                x = torch.where(imposed.isnan(), x, imposed + sigma * self.noises.normal(chosen, 0))

            def advance(done: int) -> None:
                bar.update(min(part.start + done * len(x) / steps, count) - bar.n)

            with showing_setup(progress):
                x = chain.run(x, chosen, imposed, advance)
            x = self.space.to_data(x, self.clamp).cpu()
            return self._as_result(x if given is None else x.where(given.isnan(), given))

        with bar:
            limit = self.batch_size or self.steppers.chunk_size
            yield from in_chunks(count, limit, run_chunk, self.steppers.free_memory)

    def _first_state(self, indices: Tensor, init: Tensor | None) -> Tensor:
        start = self.schedule.start
        if init is not None and (start is None or start.mean is not None):
            return init
        if start is None:
            return self.space.from_data(self.uniform(indices))
        mean = init if init is not None else start.mean or 0
        return mean + start.deviation * self.noises.normal(indices, philox.START_DRAW)

    @property
    def noises(self) -> philox.ImageNoise:
        return philox.ImageNoise(self.key.to(self.choice.device), self.shape)

    def uniform(self, indices: Tensor) -> Tensor:
        """Draw these images' first states, uniform in the data's range, on the sampler's device."""
        return self.space.fractions_to_data(self.noises.uniform(indices, philox.START_DRAW))

    def _as_result(self, images: Tensor) -> Tensor:
        return channels_as_complex(images) if self.is_complex else images

    def _to_chain(self, images: Tensor) -> Tensor:
        return self.space.from_data(images.detach().to(self.choice.device, torch.float32))

    def _checked_init(self, init: Tensor, count: int) -> Tensor:
        if init.shape not in (self.shape, (1, *self.shape), (count, *self.shape)):
            raise ValueError(f"init has shape {list(init.shape)}, not {[count, *self.shape]}")
        if not init.is_floating_point() or not self._to_chain(init).isfinite().all():
            raise ValueError("init must hold finite floating-point values in the data's range")
        return init.expand(count, *self.shape)


def check_fits_memory(count: int, shape: tuple[int, ...]) -> None:
    size, memory = 4 * count * math.prod(shape), math.inf
    if hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if size > memory:
        raise MemoryError(
            f"{count:,} images of shape {shape} need {size / 1e9:,.1f} GB, and this machine has "
            f"{memory / 1e9:.1f}: draw them in parts with first=, or to disk with "
            "`ncsn-fast sample`"
        )
