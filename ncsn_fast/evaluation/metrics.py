"""`evaluate`: Frechet distance, kernel distance and Inception score, through torchmetrics."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ncsn_fast.arguments import whole_number
from ncsn_fast.backends.choice import resolve_device
from ncsn_fast.data.images import Data, Images, open_images
from ncsn_fast.data.pictures import find_pictures, picture_shape
from ncsn_fast.evaluation.features import Extractor, Features, make_extractor
from ncsn_fast.extras import import_extra
from ncsn_fast.progress import progress_bar

KERNEL_SUBSET = 1000
INCEPTION_SPLITS = 10


def evaluate(
    samples: Data,
    reference: Data,
    *,
    features: Features = "inception",
    weights: str | Path | None = None,
    batch_size: int = 64,
    device: torch.device | str | None = None,
    progress: bool | None = None,
) -> dict[str, Any]:
    """Score `samples` against `reference`. Either is anything that `train` takes as data.

    With Inception (downloaded, or from the file `weights`) the result has fid, kid and
    inception_score. `features` may instead be a Hugging Face model's name or a function of images
    [N, C, H, W]; the result then has frechet_distance and kernel_distance, and no FID.
    Reference pictures are fitted to the samples' size. Images are read a batch at a time.
    """
    batch_size = whole_number("batch_size", batch_size, 1)
    generated = open_images(samples, default_size=_own_size(samples))
    channels, height, width = generated.shape
    real = open_images(reference, size=(height, width), channels=channels)
    if min(len(generated), len(real)) < 2:
        raise ValueError("samples and reference need at least two images each")
    import_extra("torchmetrics", "evaluate")
    extractor = make_extractor(features, weights, resolve_device(device))

    scores = None
    with progress_bar(progress, total=len(generated) + len(real), unit=" images") as bar:
        for images in (generated, real):
            for found, logits in _extract(extractor, images, batch_size):
                scores = scores or Scores(found.shape[1], min(len(generated), len(real)))
                scores.add(found, logits, is_real=images is real)
                bar.update(len(found))
    assert scores is not None
    counts = {"features": extractor.name, "samples": len(generated), "reference": len(real)}
    return counts | scores.compute(is_inception=features == "inception")


def _own_size(samples: Data) -> tuple[int, int] | None:
    """Large pictures are shrunk for training, but must be scored as they are."""
    files = find_pictures(Path(samples).expanduser()) if isinstance(samples, str | Path) else []
    return picture_shape(files[0])[1:] if files else None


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

    def __init__(self, size: int, fewest: int) -> None:
        from torchmetrics.image import fid, inception, kid

        given: Any = nn.Identity()
        given.num_features = size
        with warnings.catch_warnings(action="ignore"):  # that features are kept in memory
            self.frechet = fid.FrechetInceptionDistance(given)
            self.kernel = kid.KernelInceptionDistance(given, subset_size=min(KERNEL_SUBSET, fewest))
            self.inception = inception.InceptionScore(given, splits=INCEPTION_SPLITS)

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
            torch.default_generator.manual_seed(0)  # of the subsets and splits
            scores[kernel], scores[f"{kernel}_std"] = self.kernel.compute()
            if is_inception:
                scores["inception_score"], scores["inception_score_std"] = self.inception.compute()
        return {name: score.item() for name, score in scores.items()}
