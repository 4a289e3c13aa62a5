"""`train`: from data to a model, in a folder that the same call resumes."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from filelock import FileLock, Timeout
from torch import nn

from ncsn_fast.arguments import check_flags, whole_number
from ncsn_fast.backends.choice import triton_obstacle
from ncsn_fast.backends.failures import is_out_of_memory
from ncsn_fast.checkpoint.load import load
from ncsn_fast.checkpoint.locate import RUN_MODEL
from ncsn_fast.checkpoint.save import weights_digest
from ncsn_fast.data.images import Data, open_images
from ncsn_fast.data.interface import Images
from ncsn_fast.data.ranges import UNIT, suitably_scaled, survey
from ncsn_fast.extras import import_extra
from ncsn_fast.files import remove_partials
from ncsn_fast.models.live import looks_like_ncsn, unwrap
from ncsn_fast.models.model import ScoreNetwork
from ncsn_fast.models.own_network import OwnNetwork
from ncsn_fast.models.settings import Ladder
from ncsn_fast.models.sigma_network import Network, SigmaNetwork
from ncsn_fast.names import Depth, Family, Layout, Loss, Preset
from ncsn_fast.processes import Place, find_place
from ncsn_fast.training.batches import Batches
from ncsn_fast.training.loop import Loop
from ncsn_fast.training.recipe import SETTINGS, Recipe, make_recipe
from ncsn_fast.training.run import Run
from ncsn_fast.training.start import starting_model

MOST_CACHED_BYTES = 4 * 2**30
COMPILE_FROM_STEPS = 2000  # compiling takes a minute or two, and on a CPU gains little or loses


def train(
    data: Data,
    out: str | Path,
    *,
    preset: Preset | None = None,
    init: nn.Module | str | Path | None = None,
    family: Family | None = None,
    width: int | None = None,
    depth: Depth | None = None,
    image_size: int | tuple[int, int] | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    warm_up: int | None = None,
    ema: float | None = None,
    loss: Loss | None = None,
    flip: bool | None = None,
    dequantize: bool | None = None,
    sigmas: Ladder | None = None,
    steps_per_level: int | None = None,
    step_size: float | None = None,
    seed: int | None = None,
    retune: bool = False,
    layout: Layout | None = None,
    device: torch.device | str | None = None,
    compile: bool | None = None,
    checkpoint_every: int | None = None,
    report_every: int = 5000,
    tensorboard: bool = False,
    progress: bool | None = None,
) -> Network:
    """Train NCSNv2, NCSN or NCSN++. The same call resumes a run that was stopped.

    Args:
        data: A folder or a file of pictures or arrays, an array, a `Dataset`, or one of the names
            `"mnist"`, `"fashion-mnist"` and `"cifar10"`.
        out: The run's folder.
        preset: A published recipe, which the other options override.
        init: A model or a checkpoint to fine-tune, which brings its architecture and noise levels.
            It may also be a module of your own that computes the score as `init(x, sigma)`. A copy
            of it is trained.
        family: The kind of network. The default is `"ncsnv2"`.
        width: The number of channels in the first stage. The default is 64.
        depth: By default `"base"` under 96 pixels, `"deeper"` under 256, and else `"deepest"`. For
            NCSN++ it is `"shallow"`, `"base"` (the default) or `"deeper"`.
        image_size: The side or the `(H, W)` that pictures are scaled and centre-cropped to. The
            default is the size that most of them share, up to 256 a side, and else at most 64.
        steps: The default is 100,000. More steps extend a finished run.
        batch_size: Over all processes. The default is 128.
        learning_rate: Adam's. The default is `1e-4 * 128 / width`, or twice that for NCSN++, and
            at most 1e-3.
        warm_up: The steps over which the learning rate rises from zero. The default is 0, or 5000
            for NCSN++.
        ema: The decay of the weights' moving average. The default is 0.999, and 0 keeps none.
        loss: Denoising score matching (the default), or sliced score matching, which runs in fp32.
        flip: Whether to mirror half of the images.
        dequantize: Whether to add uniform noise of 1/256 of the data's range.
        sigmas: The noise levels, from the highest to the lowest. By default the data decides.
        steps_per_level: The sampler's Langevin steps at each noise level. The default is 5.
        step_size: The sampler's step at the lowest level. By default the noise levels decide.
        seed: For the first weights, the order of the data and the noise. The default is 0.
        retune: Whether a run may go on with another `learning_rate` or `batch_size`.
        layout: The order of an array's axes, where its shape leaves that open.
        device: Where to train. The default is the best present.
        compile: Whether to use `torch.compile`. That is the default for GPU runs of 2000 steps or
            more.
        checkpoint_every: The steps from one save to the next. By default it saves every minute.
        report_every: The steps from one report of held-out losses and samples to the next, or 0
            for none.
        tensorboard: Whether to log the reports for TensorBoard too.
        progress: Whether to show a progress bar. By default a terminal gets one, and a log gets
            a line now and then.

    Returns:
        The model, with the moving average of its weights.
    """
    settings = {name: value for name, value in locals().items() if name in SETTINGS}
    recipe, place, folder = (
        make_recipe(preset, settings),
        find_place(device),
        Path(out).expanduser(),
    )
    check_flags(retune=retune)
    report_every = whole_number("report_every", report_every)
    if checkpoint_every is not None:
        checkpoint_every = whole_number("checkpoint_every", checkpoint_every, 1)
    if recipe.batch_size % place.world:
        raise ValueError(
            f"batch_size {recipe.batch_size} is no multiple of {place.world} processes"
        )
    if init is not None:
        if fixed := [name for name in ("family", "width", "depth") if settings.get(name)]:
            raise ValueError(f"{', '.join(fixed)} cannot be chosen: the init model decides")
        if not isinstance(init, nn.Module | str | os.PathLike):
            raise TypeError(f"init is a module or a checkpoint's path, not {init!r}")
        init = unwrap(init) if isinstance(init, nn.Module) else load(init)
    if compile is None:
        pays = recipe.steps >= COMPILE_FROM_STEPS and place.device.type == "cuda"
        compile = pays and not triton_obstacle()

    if isinstance(data, str | Path) and folder.resolve().is_relative_to(
        Path(data).expanduser().resolve()
    ):
        raise ValueError(f"put the run outside {data}, where its pictures would count as data")
    # A run that is resumed keeps the size and the channels that it began with.
    own = _own_module(init)
    load_run = partial(load, folder / RUN_MODEL, False, module=own)
    guide = load_run() if (folder / RUN_MODEL).exists() else init
    images = _open(data, recipe, guide, layout)
    found = survey(images)
    # A user's own module is known by its class, since each resumption gives it new random weights.
    origin = None if init is None else type(init).__name__ if own is init else weights_digest(init)
    given = [name for name, value in settings.items() if value is not None]
    run = Run(folder, recipe, found.digest, origin, given, retune)
    with ExitStack() as stack:
        stack.enter_context(_process_group(place))
        run.stored()  # refuses before anything is written
        if place.rank == 0:
            stack.enter_context(_sole_owner(run))
        stored = run.stored()
        if stored:
            images, model = replace(images, scale=stored.scale), load_run(ema=False)
        else:
            known_range = (
                init.sampling.data_range if isinstance(init, ScoreNetwork | SigmaNetwork) else None
            )
            images = suitably_scaled(images, found, known_range)
            model = starting_model(recipe, given, images, found.range_of(images), init)
        share = slice(place.rank, None, place.world)
        batches = Batches(images, recipe, share, model.sampling.data_range or UNIT)
        stack.enter_context(_naming_the_batch_size(recipe))
        loop = Loop(run, model, batches, place, compile)
        if stored:
            loop.learner.restore(stored.tensors, stored.step)
        if tensorboard and place.rank == 0:
            writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
            loop.board = stack.enter_context(writer(run.reports, purge_step=loop.learner.step + 1))
        loop.train(checkpoint_every, report_every, progress)
        if place.world > 1:
            dist.barrier()
    return load_run()


def _own_module(init: nn.Module | None) -> nn.Module | None:
    """The user's own module in `init`, which no checkpoint can describe, if there is one."""
    if isinstance(init, OwnNetwork):
        return init.network
    return None if isinstance(init, SigmaNetwork) or looks_like_ncsn(init) else init


def _open(data: Data, recipe: Recipe, init: nn.Module | None, layout: str | None) -> Images:
    shape = init.sampling.shape if isinstance(init, ScoreNetwork | SigmaNetwork) else None
    channels = init.architecture.channels if isinstance(init, SigmaNetwork) else None
    if init is not None and looks_like_ncsn(init):
        channels = init.get_parameter("begin_conv.weight").shape[1]
    images = open_images(
        data,
        size=recipe.image_size,
        default_size=shape and shape[1:],
        channels=channels,
        layout=layout,
    )
    # A Dataset is read anew each time, since it may augment.
    return images.cached(MOST_CACHED_BYTES) if isinstance(data, str | Path) else images


@contextmanager
def _naming_the_batch_size(recipe: Recipe) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise MemoryError(
            f"training ran out of memory with a batch of {recipe.batch_size}: pass a smaller "
            "batch_size="
        ) from error


@contextmanager
def _process_group(place: Place) -> Iterator[None]:
    with ExitStack() as stack:
        if place.device.type == "cuda":
            stack.enter_context(torch.cuda.device(place.device))
        if place.world > 1 and not dist.is_initialized():
            dist.init_process_group("nccl" if place.device.type == "cuda" else "gloo")
            stack.callback(dist.destroy_process_group)
        yield


@contextmanager
def _sole_owner(run: Run) -> Iterator[None]:
    """Lock the run's folder against other training processes, and delete unfinished files."""
    folder = run.folder
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise FileExistsError(f"another process is training in {folder}") from None
    with lock:
        remove_partials(folder)
        remove_partials(run.reports)
        yield
