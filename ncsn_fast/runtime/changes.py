"""Detects a change to any weight's values, by hashing the weights on every call."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from ncsn_fast.backends.choice import Choice
from ncsn_fast.backends.hashing import Hasher
from ncsn_fast.backends.self_test import WrongResult
from ncsn_fast.recording.graph import Weight


class ValueWatch:
    """Hashes every weight, as edits through `.data` and fused optimizers leave no other trace."""

    def __init__(self, weights: Iterable[Weight], choice: Choice) -> None:
        groups: defaultdict[tuple[torch.device, int], list[Weight]] = defaultdict(list)
        for weight in (weight for weight in weights if weight.tensor.numel()):
            groups[weight.tensor.device, min(weight.dtype.itemsize, 4)].append(weight)
        self.groups, self.hashers = list(groups.values()), []
        for (device, word_bytes), group in groups.items():
            kernel = choice.hash_kernel(device) if word_bytes > 1 else None
            hasher = Hasher([weight.tensor for weight in group], kernel)
            if kernel and device.type == "cuda" and not torch.equal(hasher(), hasher.by_torch()):
                raise WrongResult("the hash of the weights is wrong")
            self.hashers.append(hasher)
        self.hashes: list[Tensor] | None = None

    def digests_if_changed(self) -> dict[Weight, bytes] | None:
        """Each weight's hash, or None if nothing has changed since the last call.

        The first call always returns the hashes.
        """
        before, self.hashes = self.hashes, (hashes := [hasher() for hasher in self.hashers])
        if before is not None and all(map(torch.equal, before, hashes)):
            return None
        return {
            weight: part.numpy().tobytes()
            for group, hasher, whole in zip(self.groups, self.hashers, hashes, strict=True)
            for weight, part in zip(group, whole.cpu().split(hasher.block_counts), strict=True)
        }
