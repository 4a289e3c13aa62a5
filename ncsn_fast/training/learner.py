"""A model with its optimizer and its EMA copy, and the step that trains them."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ncsn_fast.backends.choice import has_cpu_kernels
from ncsn_fast.checkpoint.native import group
from ncsn_fast.checkpoint.save import stored_weights
from ncsn_fast.models.model import ScoreNetwork
from ncsn_fast.models.own_network import OwnNetwork
from ncsn_fast.models.sigma_network import Network, SigmaNetwork
from ncsn_fast.runtime.accelerated import accelerate
from ncsn_fast.score_matching import denoising_loss, sliced_loss
from ncsn_fast.training.batches import DROPOUT, NOISE, stream_seed
from ncsn_fast.training.recipe import Recipe

ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
# NCSN++'s published learning rate, warm-up steps and gradient clipping, for every `SigmaNetwork`.
SIGMA_RATE, SIGMA_WARM_UP, SIGMA_GRADIENT_NORM = 2e-4, 5000, 1.0


def default_rate(model: Network) -> float:
    """Return the default learning rate: the published one times 128 / width, and at most 1e-3."""
    if isinstance(model, SigmaNetwork):
        return min(1e-3, SIGMA_RATE * 128 / getattr(model.architecture, "width", 128))
    return min(1e-3, 1e-4 * 128 / model.begin_conv.out_channels)


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


class Learner:
    def __init__(
        self,
        model: Network,
        recipe: Recipe,
        device: torch.device,
        *,
        compile: bool,
        share: slice = slice(None),
        distributed: bool = False,
    ) -> None:
        self.recipe, self.device, self.share, self.step = recipe, device, share, 0
        # A user's module may view its tensors in ways that channels-last ones do not allow.
        is_own = isinstance(model, OwnNetwork)
        self.layout = torch.preserve_format if is_own else torch.channels_last
        self.model = model.to(device, memory_format=self.layout).train()  # type: ignore[call-overload]
        self.average = copy.deepcopy(model).requires_grad_(False) if recipe.ema else model
        self.sees_sigma = isinstance(model, SigmaNetwork)
        self.rate = recipe.learning_rate or default_rate(model)
        self.warm_up = SIGMA_WARM_UP * self.sees_sigma if recipe.warm_up is None else recipe.warm_up
        self.optimizer = torch.optim.Adam(model.parameters(), self.rate, fused=True)
        self.weights, self.averaged = list(model.parameters()), list(self.average.parameters())
        self.generator = torch.Generator(device)
        # The sliced loss takes second derivatives, which bfloat16 spoils and which do not compile.
        denoising = recipe.loss == "denoising"
        self.autocast = denoising and has_fast_bfloat16(device)
        self.network: nn.Module = model
        # Only NCSN and NCSNv2 train on the fused kernels: NCSN++'s dropout cannot be recorded.
        is_fusable = isinstance(model, ScoreNetwork) and device.type == "cpu" and has_cpu_kernels()
        if is_fusable and denoising and not (self.autocast or compile):
            self.network = accelerate(model)
        if distributed:
            self.network = nn.parallel.DistributedDataParallel(
                self.network, broadcast_buffers=False
            )
        if compile and denoising:
            self.network = torch.compile(self.network, dynamic=False)  # type: ignore[assignment]

    def take_step(self, x: Tensor) -> Tensor:
        """Take one optimizer step on this process's share of a batch, and return the loss.

        `x` has already been through `ChainSpace.from_data`.
        """
        with self._seeded_dropout():
            loss = self._loss(x.contiguous().to(memory_format=self.layout))
            self.optimizer.zero_grad()
            loss.backward()
        if self.sees_sigma:
            nn.utils.clip_grad_norm_(self.weights, SIGMA_GRADIENT_NORM)
        self.step += 1
        self.optimizer.param_groups[0]["lr"] = self.rate * min(1, self.step / max(1, self.warm_up))
        self.optimizer.step()
        if self.recipe.ema:
            # The decay starts low, so that the average soon forgets the random initial weights.
            decay = min(self.recipe.ema, self.step / (self.step + 9))
            get_ema_multi_avg_fn(decay)(self.averaged, self.weights, None)
            for target, source in zip(self.average.buffers(), self.model.buffers(), strict=True):
                target.copy_(source)  # such as a batch norm's statistics
        return loss.detach()

    @contextmanager
    def _seeded_dropout(self) -> Iterator[None]:
        """Seed torch's global generators for this step's dropout, and restore them afterwards."""
        on_gpu = self.device.type == "cuda" and self.sees_sigma
        with torch.random.fork_rng([self.device] * on_gpu):
            seed = stream_seed(self.recipe.seed, DROPOUT, self.step) + (self.share.start or 0)
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                torch.cuda.manual_seed(seed)
            yield

    def _loss(self, x: Tensor) -> Tensor:
        sigmas, size = self.model.sigmas, self.recipe.batch_size
        assert sigmas is not None
        generator = self.generator.manual_seed(stream_seed(self.recipe.seed, NOISE, self.step))

        # Drawn for the whole batch, so that the number of processes does not change the run.
        def normal() -> Tensor:
            shape = size, *x.shape[1:]
            return torch.randn(shape, generator=generator, device=self.device)[self.share]

        if self.sees_sigma:  # log(sigma) is uniform between the ends
            shares = torch.rand(size, generator=generator, device=self.device)[self.share]
            labels = sigma = sigmas[-1] * (sigmas[0] / sigmas[-1]) ** shares
        else:
            labels = torch.randint(len(sigmas), [size], generator=generator, device=self.device)
            sigma = sigmas[labels := labels[self.share]]
        if self.recipe.loss == "denoising":
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast):
                return denoising_loss(lambda y: self.network(y, labels), x, sigma, noise=normal())
        # In u = y / sigma the score is sigma * s, which weighs each level by sigma^2.
        sigma = sigma.view(-1, 1, 1, 1)
        u = x / sigma + normal()
        return sliced_loss(
            lambda u: sigma * self.network(sigma * u, labels), u, directions=normal()
        )

    def tensors(self) -> dict[str, Tensor]:
        """Return all that a checkpoint stores: the weights, Adam's moments and the EMA weights."""
        stored = stored_weights(self.model)
        for name, weight in self.model.named_parameters():
            if moments := self.optimizer.state.get(weight):
                stored |= {f"{moment}/{name}": moments[moment] for moment in ADAM_MOMENTS}
        if self.recipe.ema:
            stored |= {
                f"ema/{name}": weight for name, weight in stored_weights(self.average).items()
            }
        return stored

    def restore(self, stored: Mapping[str, Tensor], step: int) -> None:
        """Restore the step, the EMA weights and Adam's state from a checkpoint's tensors.

        The model's own weights are not restored here, since it was built from the same file.
        """
        self.step = step
        if self.recipe.ema:
            self.average.load_state_dict(group(stored, "ema"), strict=False)
        for name, weight in self.model.named_parameters() if step else ():
            if f"{ADAM_MOMENTS[0]}/{name}" not in stored and self.sees_sigma:
                continue  # it has had no gradient
            self.optimizer.state[weight] = {
                "step": torch.tensor(float(step), device=self.device),
                **{
                    key: torch.empty_like(weight).copy_(stored[f"{key}/{name}"])
                    for key in ADAM_MOMENTS
                },
            }
