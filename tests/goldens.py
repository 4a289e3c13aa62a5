"""The official implementations' outputs in tests/files, and the networks that they came from."""

import json
import math
import re
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from ncsn_fast.checkpoint.load import circular_convs, load
from ncsn_fast.models.model import assemble
from ncsn_fast.models.recognise import recognise

DATA = Path(__file__).parent / "files"
SCORES = sorted(path.stem for path in (DATA / "scores").glob("*.npz"))
CHAINS = sorted(path.stem for path in (DATA / "chains").glob("*.npz"))
TRAINED = ["ncsn_fashion", "ncsnv2_fashion"]
# As parameters of a test, with the larger networks marked as slow.
REFERENCES = [
    pytest.param(
        name, marks=[pytest.mark.slow] * bool(re.search("cifar|mnist|deeper|fashion|logit", name))
    )
    for name in SCORES + TRAINED
]


def arrays(path):
    with np.load(path) as stored:
        return {k: v.item() if v.ndim == 0 else torch.from_numpy(v) for k, v in stored.items()}


def synthetic_weight(key, shape, is_unet=False):
    z = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
    if key.endswith(".W"):
        z = 16 * z if len(shape) == 1 else z * 0.8 / math.sqrt(shape[0])
    elif len(shape) == 4 or (is_unet and len(shape) == 2):
        z = z * 0.8 / math.sqrt(math.prod(shape[1:]))
    else:
        z = 0.1 * z if key.endswith((".bias", ".beta", ".b")) else 0.8 + 0.2 * z
    return torch.from_numpy(z).float()


def with_synthetic_weights(module, is_unet=False):
    for name, weight in module.named_parameters():
        weight.data = synthetic_weight(name, weight.shape, is_unet)
    return module.eval()


def golden(name):
    """A new copy of the network, and its x, labels and score."""
    case = arrays(DATA / "scores" / f"{name}.npz")
    case |= json.loads(case["meta"])
    shapes = {key: shape for key, shape in case["shapes"].items() if key != "sigmas"}
    weights = {key: synthetic_weight(key, shape) for key, shape in shapes.items()}
    architecture, options = recognise(weights), dict(case["options"])
    circular = circular_convs(architecture, options.pop("padding", "zeros"))
    architecture = replace(architecture, circular_convs=circular, **options)
    return assemble(architecture, weights, case["sigmas"].float()), case


def reference(name):
    """A golden or a trained network, and its expected scores."""
    if name in SCORES:
        return golden(name)
    return load(DATA / "trained" / name), arrays(DATA / "trained" / name / "expected.npz")
