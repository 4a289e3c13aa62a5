"""Notices any change to a live module, on every call and whatever the clock says."""

from itertools import chain
from operator import is_

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ncsn_fast.backends.choice import Choice
from ncsn_fast.backends.hashing import Hasher
from ncsn_fast.backends.self_test import WrongResult

HELD_BY_A_LAYER = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")


class StructureWatch:
    """Remembers which objects a module is made of: its layers, attributes, hooks and tensors."""

    def __init__(self, module: nn.Module) -> None:
        layers = list(module.modules())
        classes = {base for layer in layers for base in type(layer).__mro__}
        tables = [
            *map(vars, layers),
            *(vars(layer)[name] for layer in layers for name in HELD_BY_A_LAYER),
            *map(vars, classes - set(nn.Module.__mro__)),  # so that a patched `forward` shows
            torch_module._global_forward_hooks,
            torch_module._global_forward_pre_hooks,
        ]
        # Most tables are empty, and it is quicker to see that than to walk them.
        self.empty = [table for table in tables if not table]
        self.views = [table.values() for table in tables if table]
        self.objects = list(chain.from_iterable(self.views))
        self.layers, self.classes = (
            layers[1:],
            list(map(type, layers)),
        )  # `module` must be free to go
        self.weights = list(module.parameters())
        self.memories = [weight.detach() for weight in self.weights]

    def is_unchanged(self, module: nn.Module) -> bool:
        objects = list(chain.from_iterable(self.views))
        return (
            len(objects) == len(self.objects)
            and all(map(is_, objects, self.objects))
            and not any(self.empty)
            and [type(module), *map(type, self.layers)] == self.classes
            and self.weights_are_in_place()
        )

    def weights_are_in_place(self) -> bool:
        """Whether each weight still has its memory, which an assignment to `.data` replaces."""
        return all(map(Tensor.is_set_to, self.weights, self.memories))


class ValueWatch:
    """Hashes every weight, as edits through `.data` and fused optimizers leave no other trace."""

    def __init__(self, weights: list[Tensor], choice: Choice) -> None:
        self.hashers = []
        for device in {weight.device for weight in weights}:
            kernel = choice.hash_kernel(device)
            hasher = Hasher([weight for weight in weights if weight.device == device], kernel)
            if kernel and device.type == "cuda" and not torch.equal(hasher(), hasher.by_torch()):
                raise WrongResult("the hash of the weights is wrong")
            self.hashers.append(hasher)
        self.hashes: list[Tensor] = []

    def has_changed(self) -> bool:
        """Since the last call. The first call says that they have."""
        before, self.hashes = self.hashes, [hasher() for hasher in self.hashers]
        return not before or not all(map(torch.equal, before, self.hashes))
