"""Training batches that depend only on the seed and the step, so that resuming is exact."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ncsn_fast.data.interface import Images
from ncsn_fast.data.ranges import Range
from ncsn_fast.training.recipe import Recipe

HELD_OUT_SHARE, MOST_HELD_OUT = 0.02, 256
SPLIT, ORDER, AUGMENT, NOISE, DROPOUT = range(5)  # the purposes that `stream_seed` takes


def stream_seed(seed: int, purpose: int, number: int = 0) -> int:
    """Derive an independent seed from the run's, for one purpose and one step or epoch."""
    return int(np.random.SeedSequence([seed, purpose, number]).generate_state(1)[0])


class Batches(Dataset[Tensor]):
    """`batches[step]` is this process's share of that step's batch."""

    def __init__(self, images: Images, recipe: Recipe, share: slice, data_range: Range) -> None:
        self.data_range = data_range
        self.images, self.recipe, self.share = images, recipe, share
        shuffled = np.random.default_rng(stream_seed(recipe.seed, SPLIT)).permutation(len(images))
        held = min(MOST_HELD_OUT, max(int(len(images) > 1), int(HELD_OUT_SHARE * len(images))))
        self.held_out, self.training = shuffled[:held].tolist(), shuffled[held:]
        self.epoch, self.order = -1, self.training

    def __getitem__(self, step: int) -> Tensor:
        size = self.recipe.batch_size
        positions = range(step * size, (step + 1) * size)[self.share]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(stream_seed(self.recipe.seed, AUGMENT, step))
            flipped = (torch.rand(size, 1, 1, 1) < 0.5)[self.share]
            x = self.images.batch([self._index(position) for position in positions])
            if self.recipe.dequantize:
                (low, high), u = self.data_range, torch.rand(size, *x.shape[1:])[self.share]
                x = low + (255 * (x - low) + (high - low) * u) / 256
        return torch.where(flipped, x.flip(-1), x) if self.recipe.flip else x

    def _index(self, position: int) -> int:
        """Return the index of the image at this position in the sequence of shuffled epochs."""
        epoch, offset = divmod(position, len(self.training))
        if epoch != self.epoch:
            generator = np.random.default_rng(stream_seed(self.recipe.seed, ORDER, epoch))
            self.epoch, self.order = epoch, generator.permutation(self.training)
        return int(self.order[offset])
