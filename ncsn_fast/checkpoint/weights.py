"""Finds the network's weights among a file's tensors, and tells EMA weights from raw ones.

A "set" is one copy of the network's weights. The "average" is the EMA set.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from ncsn_fast.checkpoint.score_sde import UNTRAINED_WEIGHT, recognise_ncsnpp
from ncsn_fast.models.model import skeleton
from ncsn_fast.models.recognise import recognise

Weights = dict[str, Tensor]

# A key that ends in one of these marks a set: the first for NCSN and NCSNv2, the second for NCSN++.
NCSN_MARK, NCSNPP_MARK = "begin_conv.weight", "all_modules.1.weight"
# Matches every name in the state dicts of those networks.
LAYERS = re.compile(r"sigmas|(begin_conv|normalizer|end_conv|res\d+|refine\d+|all_modules)\..*")
ROLES = {
    **dict.fromkeys(("ema", "shadow", "average", "averaged", "swa", "polyak"), "average"),
    # What EMA libraries call the copy of the raw weights that they keep beside the average.
    **dict.fromkeys(("online", "collected", "current", "backup"), "raw"),
}
OFFICIAL_EMA_SLOT = 4  # [weights, optimizer, epoch, step, EMA]


@dataclass(frozen=True)
class WeightSet:
    entry: str  # the prefix of its keys in the file, or "." if they have none
    weights: Weights  # by their names in the network, perhaps with "sigmas"
    is_average: bool

    def origin(self, path: Path) -> str:
        return f"{'EMA weights ' * self.is_average}from {path.name}"


def choose_weights(
    tensors: Mapping[str, Tensor], *, entry: str | None, ema: bool | None, file_name: str
) -> WeightSet:
    """Return the set of weights to load, or raise an error if the choice is ambiguous.

    `entry` picks a set by name. Otherwise `ema` picks the average or the raw set, and None prefers
    the average.
    """
    if not tensors.keys() - {""}:
        raise ValueError(f"{file_name} holds no state dict")
    sets, unread = _find_sets(tensors)
    averages, raw = ([s for s in sets if s.is_average == wanted] for wanted in (True, False))
    if entry is not None:
        chosen = [found for found in sets if found.entry == entry]
    elif unread and not averages and ema is not False:
        raise ValueError(
            f"{file_name} holds EMA weights that do not fit the network, such as {unread[0]}: "
            "pass ema=False to use the raw weights"
        )
    elif ema is not None and len(sets) == 1 and sets[0].is_average != ema:
        raise ValueError(f"ema={ema}, but {file_name} holds one set of weights only")
    else:
        chosen = (raw if ema is False else averages) or sets
    if not chosen or not all(_equal(other.weights, chosen[0].weights) for other in chosen[1:]):
        names = ", ".join(repr(found.entry) for found in chosen or sets)
        raise ValueError(
            f"{file_name} holds weights under {names}, and does not tell which are meant, such as "
            "the EMA ones: pass entry= with one of these names"
        )
    # An average leaves out the buffers, and any weights that were not trained.
    rest = raw[0].weights if raw and chosen[0].is_average else {}
    return replace(chosen[0], weights=rest | chosen[0].weights)


def split_off_sigmas(weights: Weights) -> tuple[Tensor | None, Weights]:
    return weights.get("sigmas"), {name: w for name, w in weights.items() if name != "sigmas"}


def without_prefixes(weights: Mapping[str, Tensor]) -> Weights:
    """Drop what DataParallel, DDP and `torch.compile` put before each key."""
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", key): value for key, value in weights.items()}


def _find_sets(tensors: Mapping[str, Tensor]) -> tuple[list[WeightSet], list[str]]:
    """Return every set of weights, and the keys of any EMA tensors that belong to no set."""
    mark = NCSNPP_MARK if any(key.endswith(NCSNPP_MARK) for key in tensors) else NCSN_MARK
    prefixes = [key.removesuffix(mark) for key in tensors if key.endswith(mark)]
    if not prefixes:
        recognise(tensors)  # raises, and says what the weights look like
    first = _keys_under(prefixes[0], tensors, prefixes)
    copies = _renamed_copies(tensors, {name: tensors[key] for name, key in first.items()}, mark)
    # prefix -> name in the network -> key
    keys = {
        prefix: _keys_under(prefix, tensors, [*prefixes, *copies]) for prefix in prefixes
    } | copies

    # Lightning puts the average in `state_dict`, and the raw weights in `current_model_state`.
    unmarked = "average" if set(map(_role, keys)) == {"raw", None} else "raw"
    sets = []
    for prefix, held in keys.items():
        weights = _enclosing_sigmas(tensors, prefix) | {n: tensors[key] for n, key in held.items()}
        is_average = (_role(prefix) or unmarked) == "average"
        sets.append(WeightSet(prefix.rstrip("./") or ".", weights, is_average))
    read = {key for held in keys.values() for key in held.values()}
    least = tensors[prefixes[0] + mark].numel()  # smaller tensors, such as counters, are ignored
    unread = [key for key, tensor in tensors.items() if tensor.numel() >= least and key not in read]
    return sets, [key for key in unread if _role(key) == "average" and "exp_avg" not in key]


def _keys_under(prefix: str, tensors: Mapping[str, Tensor], others: list[str]) -> dict[str, str]:
    """Map names in the network to the keys under `prefix`, leaving out sets nested below it.

    `others` are the prefixes of all the sets.
    """
    inner = [other.removeprefix(prefix) for other in others if other.startswith(prefix)]
    branches = tuple(re.split(r"(?<=[./])", path)[0] for path in inner if path)
    names = (key.removeprefix(prefix) for key in tensors if key.startswith(prefix))
    return {name: prefix + name for name in names if not name.startswith(branches)}


def _renamed_copies(
    tensors: Mapping[str, Tensor], like: Weights, mark: str
) -> dict[str, dict[str, str]]:
    """Find sets with the shapes of `like` whose keys are spelled differently.

    EMA libraries drop the dots, replace them with underscores, or keep a plain list. The result
    maps each set's prefix to a mapping from names in the network to keys.
    """
    like = {name: tensor for name, tensor in like.items() if LAYERS.fullmatch(name)}
    parameters = [name for name in like if name != "sigmas"]
    if parameters == sorted(parameters):  # safetensors sorts keys, so rebuild the layers' order
        weights = {name: like[name] for name in parameters}
        with torch.device("meta"):
            network = (
                skeleton(recognise(weights))
                if mark == NCSN_MARK
                else recognise_ncsnpp(weights).build()
            )
        parameters = [name for name, _ in network.named_parameters() if name in like]
    trained = [name for name in parameters if name != UNTRAINED_WEIGHT]
    spellings = [
        {name: name.replace(".", "") for name in parameters},
        {name: name.replace(".", "_") for name in parameters},
        *({name: str(k) for k, name in enumerate(order)} for order in (trained, parameters, like)),
    ]
    copies = {}
    for spelling in spellings:
        first = spelling[mark]
        for prefix in (key.removesuffix(first) for key in tensors if key.endswith(first)):
            if all(
                getattr(tensors.get(prefix + key), "shape", None) == like[name].shape
                for name, key in spelling.items()
            ):
                copies[prefix] = {name: prefix + key for name, key in spelling.items()}
    return copies


def _role(path: str) -> str | None:
    """Classify a key as "average" or "raw", or return None if it shows neither.

    The last of its words that is in ROLES decides. Failing that, its place in the official
    checkpoint's list does.
    """
    for word in reversed(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", path)):  # snake or camel case
        if word.lower() in ROLES:
            return ROLES[word.lower()]
    slot = path.partition(".")[0]
    return "average" if slot.isdecimal() and int(slot) >= OFFICIAL_EMA_SLOT else None


def _enclosing_sigmas(tensors: Mapping[str, Tensor], prefix: str) -> Weights:
    """Return {"sigmas": ...} from the set or the nearest wrapper that has them, or else {}."""
    keys = [key for key in tensors if re.fullmatch(r"(.*\.)?sigmas", key)]
    enclosing = [key for key in keys if prefix.startswith(key.removesuffix("sigmas"))]
    return {"sigmas": tensors[max(enclosing, key=len)]} if enclosing else {}


def _equal(first: Weights, second: Weights) -> bool:
    names = first.keys() - {"sigmas"}
    return names == second.keys() - {"sigmas"} and all(
        torch.equal(first[name], second[name]) for name in names
    )
