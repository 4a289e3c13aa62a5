"""The feature networks with which `evaluate` compares samples to reference images."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from ncsn_fast.checkpoint.torch_file import named_tensors, read_torch_file
from ncsn_fast.checkpoint.weights import without_prefixes
from ncsn_fast.data.pictures import to_bytes, to_picture
from ncsn_fast.extras import import_extra

Features = str | Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Extractor:
    """A feature network and its name.

    `run` takes images [N, C, H, W] and returns (features [N, D], logits). Only Inception has
    logits, and the others give None.
    """

    name: str
    run: Callable[[Tensor], tuple[Tensor, Tensor | None]]


def make_extractor(
    features: Features, weights: str | Path | None, device: torch.device
) -> Extractor:
    """Build the extractor for "inception", a Hugging Face model's name, or a callable."""
    if features == "inception":
        return _inception(weights, device)
    if weights is not None:
        raise ValueError("weights= is a file of Inception weights, so it cannot go with features=")
    if isinstance(features, str):
        return _hugging_face(features, device)
    held = next(features.parameters(), None) if isinstance(features, nn.Module) else None
    place = device if held is None else held.device
    name = getattr(features, "__name__", type(features).__name__)

    def run(images: Tensor) -> tuple[Tensor, None]:
        with _in_eval_mode(features):
            return torch.as_tensor(features(images.to(place))).flatten(1), None

    return Extractor(name, run)


@contextmanager
def _in_eval_mode(features: object) -> Iterator[None]:
    """Put a module, or the module that owns a method, in eval mode for this block.

    Each layer then gets back the mode that it had. Any other callable is left alone.
    """
    module = getattr(features, "__self__", features)
    modes = (
        {part: part.training for part in module.modules()} if isinstance(module, nn.Module) else {}
    )
    try:
        for part in modes:
            part.training = False
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def _as_rgb(images: Tensor) -> Tensor:
    if images.shape[1] not in (1, 3) or images.min() < 0 or images.max() > 1:
        raise ValueError(
            f"this feature network takes pictures of 1 or 3 channels in [0, 1], and these have "
            f"{images.shape[1]} in [{images.min():.3g}, {images.max():.3g}]"
        )
    return images.expand(-1, 3, -1, -1)


def _inception(weights: str | Path | None, device: torch.device) -> Extractor:
    """Load torch-fidelity's port of the TensorFlow Inception network, which resizes its input."""
    library = import_extra("torch_fidelity.feature_extractor_inceptionv3", "evaluate")
    if weights is None:
        state = torch.hub.load_state_dict_from_url(
            library.URL_INCEPTION_V3, map_location="cpu", check_hash=True, weights_only=True
        )
    else:
        state = without_prefixes(named_tensors(read_torch_file(Path(weights).expanduser())))
    # The library unpickles without restriction, so it gets only tensors that we pickled ourselves.
    checked = io.BytesIO()
    torch.save(dict(state), checked)
    checked.seek(0)
    network = library.FeatureExtractorInceptionV3(
        "inception-v3-compat", ["2048", "logits_unbiased"], feature_extractor_weights_path=checked
    )
    network.to(device).eval()

    def run(images: Tensor) -> tuple[Tensor, Tensor]:
        pixels = torch.from_numpy(to_bytes(_as_rgb(images))).permute(0, 3, 1, 2)
        features, logits = network(pixels.contiguous().to(device))
        return features, logits

    return Extractor("inception", run)


def _hugging_face(name: str, device: torch.device) -> Extractor:
    """Load a transformers model. Its features are the pooled output, or else the first token."""
    transformers = import_extra("transformers", "huggingface")
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    network, report = transformers.AutoModel.from_pretrained(
        name, trust_remote_code=False, output_loading_info=True
    )
    network.to(device).eval()
    # A classifier's checkpoint may lack the pooler, which would then be random.
    has_pooler = not any("pooler" in key for key in report["missing_keys"])

    def run(images: Tensor) -> tuple[Tensor, None]:
        pictures = [to_picture(pixels) for pixels in to_bytes(_as_rgb(images))]
        inputs = processor(images=pictures, return_tensors="pt").to(device)
        if hasattr(network, "get_image_features"):
            output = network.get_image_features(**inputs)
        else:
            output = network(**inputs)
        pooled = output if isinstance(output, Tensor) else output.get("pooler_output")
        if pooled is None or not has_pooler:
            pooled = output.last_hidden_state[:, 0]
        return pooled.flatten(1), None

    return Extractor(name, run)
