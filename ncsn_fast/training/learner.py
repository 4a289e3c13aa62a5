"""A model, its optimizer and its average, and the step that trains them."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ncsn_fast.checkpoint.native import group
from ncsn_fast.models.model import ScoreNetwork
from ncsn_fast.score_matching import ladder_loss, sliced_loss
from ncsn_fast.training.batches import NOISE, stream_seed
from ncsn_fast.training.recipe import Recipe

ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


class Learner:
    def __init__(
        self,
        model: ScoreNetwork,
        recipe: Recipe,
        device: torch.device,
        *,
        compile: bool,
        share: slice = slice(None),
        distributed: bool = False,
    ) -> None:
        self.recipe, self.device, self.share, self.step = recipe, device, share, 0
        self.model = model.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.average = copy.deepcopy(model).requires_grad_(False) if recipe.ema else model
        # The published rate at width 128, and as much more as the network is narrower.
        rate = recipe.learning_rate or min(1e-3, 1e-4 * 128 / model.begin_conv.out_channels)
        self.optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
        self.weights, self.averaged = list(model.parameters()), list(self.average.parameters())
        self.generator = torch.Generator(device)
        # The sliced loss takes second derivatives: too fine for bfloat16, and not compilable.
        denoising = recipe.loss == "denoising"
        self.autocast = denoising and has_fast_bfloat16(device)
        self.network: nn.Module = model
        if distributed:
            self.network = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
        if compile and denoising:
            self.network = torch.compile(self.network, dynamic=False)  # type: ignore[assignment]

    def take_step(self, x: Tensor) -> Tensor:
        """Train on this process's share of a batch, in the chain's space. Returns the loss."""
        loss = self._loss(x.contiguous(memory_format=torch.channels_last))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.step += 1
        if self.recipe.ema:
            # A short memory at first, so that the random start does not linger in a short run.
            decay = min(self.recipe.ema, self.step / (self.step + 9))
            get_ema_multi_avg_fn(decay)(self.averaged, self.weights, None)
        return loss.detach()

    def _loss(self, x: Tensor) -> Tensor:
        sigmas, size = self.model.sigmas, self.recipe.batch_size
        assert sigmas is not None
        generator = self.generator.manual_seed(stream_seed(self.recipe.seed, NOISE, self.step))

        # Drawn for the whole batch, so that the number of processes does not change the run.
        def normal() -> Tensor:
            shape = size, *x.shape[1:]
            return torch.randn(shape, generator=generator, device=self.device)[self.share]

        labels = torch.randint(len(sigmas), [size], generator=generator, device=self.device)
        labels = labels[self.share]
        if self.recipe.loss == "denoising":
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast):
                return ladder_loss(self.network, x, sigmas, labels=labels, noise=normal())
        # In u = y / sigma the score is sigma * s, which weighs each level by sigma^2.
        sigma = sigmas[labels].view(-1, 1, 1, 1)
        u = x / sigma + normal()
        return sliced_loss(
            lambda u: sigma * self.network(sigma * u, labels), u, directions=normal()
        )

    def tensors(self) -> dict[str, Tensor]:
        stored: dict[str, Tensor] = dict(self.model.named_parameters())
        for name, weight in self.model.named_parameters():
            if moments := self.optimizer.state.get(weight):
                stored |= {f"{moment}/{name}": moments[moment] for moment in ADAM_MOMENTS}
        if self.recipe.ema:
            stored |= {f"ema/{name}": weight for name, weight in self.average.named_parameters()}
        return stored

    def restore(self, stored: Mapping[str, Tensor], step: int) -> None:
        """The average and the optimizer; the model was built from the same file."""
        self.step = step
        if self.recipe.ema:
            self.average.load_state_dict(group(stored, "ema"), strict=False)
        for name, weight in self.model.named_parameters() if step else ():
            self.optimizer.state[weight] = {
                "step": torch.tensor(float(step), device=self.device),
                **{
                    key: torch.empty_like(weight).copy_(stored[f"{key}/{name}"])
                    for key in ADAM_MOMENTS
                },
            }
