"""`evaluate`: Frechet distance, kernel distance and Inception score, through torchmetrics."""

import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ncsn_fast.arguments import whole_number
from ncsn_fast.backends.choice import resolve_device
from ncsn_fast.data.images import Data, open_images
from ncsn_fast.data.interface import Images
from ncsn_fast.data.ranges import Survey, check_same_range, suitably_scaled, survey
from ncsn_fast.evaluation.features import Extractor, Features, make_extractor
from ncsn_fast.extras import import_extra
from ncsn_fast.names import Layout
from ncsn_fast.progress import progress_bar

KERNEL_SUBSET = 1000
INCEPTION_SPLITS = 10
# Larger values are not on the scale of [0, 1]. It is halfway between 1 and 255, on a log scale.
LARGEST_FRACTION = 16

Statistics = tuple[Tensor, Tensor]


def evaluate(
    samples: Data,
    reference: Data,
    *,
    features: Features = "inception",
    weights: str | Path | None = None,
    layout: Layout | None = None,
    batch_size: int = 64,
    device: torch.device | str | None = None,
    progress: bool | None = None,
) -> dict[str, Any]:
    """Measure how close samples are to real data, by FID, KID and the Inception score.

    Args:
        samples: Any data that `train` takes. It is read a batch at a time.
        reference: The real data, whose pictures are fitted to the samples' size. It may also be an
            `.npz` file of FID statistics (`mu` and `sigma`), which gives no KID.
        features: The network in whose features the two are compared: `"inception"`, a Hugging Face
            model's name, or any function of images `[N, C, H, W]`.
        weights: A file of Inception's weights, which are otherwise downloaded.
        layout: The order of an array's axes, as for `train`.
        batch_size: The most images that the feature network takes at once.
        device: Where it runs. The default is the best present.
        progress: As for `sample`.

    Returns:
        With Inception, a dict with `fid`, `kid` and `inception_score`. With other features it has
        `frechet_distance` and `kernel_distance`, since those cannot be compared with papers.
    """
    batch_size = whole_number("batch_size", batch_size, 1)
    generated, statistics = (
        open_images(samples, layout=layout, shrink=False),
        _read_statistics(reference),
    )
    sides = [generated]
    if statistics is None:
        channels, height, width = generated.shape
        sides.append(open_images(reference, size=(height, width), channels=channels, layout=layout))
    fewest = min(map(len, sides))
    if fewest < 2:
        raise ValueError("samples and reference need at least two images each")
    import_extra("torchmetrics", "evaluate")
    sides = _in_one_range(sides)
    extractor = make_extractor(features, weights, resolve_device(device))

    scores = None
    with progress_bar(progress, total=sum(map(len, sides)), unit=" images") as bar:
        for side, images in enumerate(sides):
            for found, logits in _extract(extractor, images, batch_size):
                scores = scores or Scores(found.shape[1], fewest, statistics)
                scores.add(found, logits, is_real=side == 1)
                bar.update(len(found))
    assert scores is not None
    counts = dict(zip(("samples", "reference"), map(len, sides), strict=False))
    return {"features": extractor.name, **counts, **scores.compute(features == "inception")}


def _read_statistics(reference: Data) -> Statistics | None:
    """The mean and covariance of the features, from an .npz with `mu` and `sigma`."""
    path = Path(reference).expanduser() if isinstance(reference, str | Path) else Path()
    if path.suffix.lower() != ".npz" or not zipfile.is_zipfile(path):
        return None
    with np.load(path, allow_pickle=False) as stored:
        if not {"mu", "sigma"} <= stored.keys():
            return None
        mean, covariance = (torch.from_numpy(stored[key].astype(float)) for key in ("mu", "sigma"))
    return mean, covariance


def _in_one_range(sides: list[Images]) -> list[Images]:
    """Put the samples and the reference on one scale, and check that their ranges agree.

    Unsigned integers keep their own units if the other side has such large values too.
    """
    surveys = [survey(images) for images in sides]
    own = [
        found.stored
        for images, found in zip(sides, surveys, strict=True)
        if images.full_scale == 1 and found.stored[1] > LARGEST_FRACTION
    ]
    sides = [
        suitably_scaled(images, found, own[0] if own else None)
        for images, found in zip(sides, surveys, strict=True)
    ]
    if len(sides) == 2:
        check_same_range(*map(Survey.range_of, surveys, sides))
    return sides


@torch.no_grad()
def _extract(
    extractor: Extractor, images: Images, batch_size: int
) -> Iterator[tuple[Tensor, Tensor | None]]:
    for part in images.parts(batch_size):
        found, logits = extractor.run(images.batch(part))
        if not found.isfinite().all():
            raise ValueError(f"images {part[0]} to {part[-1]} give features that are not finite")
        yield found.float().cpu(), None if logits is None else logits.cpu()


class Scores:
    """torchmetrics' three metrics, fed with features so that the network runs only once."""

    def __init__(self, size: int, fewest: int, statistics: Statistics | None) -> None:
        from torchmetrics.image import fid, inception, kid

        if statistics and [part.shape for part in statistics] != [(size,), (size, size)]:
            raise ValueError(
                f"the reference statistics are of shape {list(statistics[1].shape)}, and this "
                f"network gives {size} features"
            )
        self.has_real_features = statistics is None
        given: Any = nn.Identity()
        given.num_features = size
        with warnings.catch_warnings(action="ignore"):  # they warn that features stay in memory
            self.frechet = fid.FrechetInceptionDistance(given)
            self.kernel = kid.KernelInceptionDistance(given, subset_size=min(KERNEL_SUBSET, fewest))
            self.inception = inception.InceptionScore(given, splits=INCEPTION_SPLITS)
        if statistics:  # stored as the sums over two samples with this mean and covariance
            mean, covariance = statistics
            self.frechet.real_features_num_samples += 2
            self.frechet.real_features_sum += 2 * mean
            self.frechet.real_features_cov_sum += covariance + 2 * mean.outer(mean)

    def add(self, features: Tensor, logits: Tensor | None, is_real: bool) -> None:
        self.frechet.update(features.double(), real=is_real)
        self.kernel.update(features, real=is_real)
        if logits is not None and not is_real:
            self.inception.update(logits)

    def compute(self, is_inception: bool) -> dict[str, float]:
        frechet, kernel = (
            ("fid", "kid") if is_inception else ("frechet_distance", "kernel_distance")
        )
        scores = {frechet: self.frechet.compute()}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # fixes KID's subsets and IS's splits
            if self.has_real_features:
                scores[kernel], scores[f"{kernel}_std"] = self.kernel.compute()
            if is_inception:
                scores["inception_score"], scores["inception_score_std"] = self.inception.compute()
        return {name: score.item() for name, score in scores.items()}
