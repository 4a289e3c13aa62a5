"""Uses a module as a chain's score: finds its plans, and what its output must be divided by."""

import torch
from torch import Tensor, nn

from ncsn_fast.compiler.plan import Plan
from ncsn_fast.models.architecture import Architecture
from ncsn_fast.models.score_graph import score_call
from ncsn_fast.models.settings import as_ladder, same_ladder
from ncsn_fast.models.sigma_network import SigmaNetwork
from ncsn_fast.runtime.registry import CompiledCall, known_module


class ModuleScore:
    """Records a module as a score function, and provides its plan for each batch size.

    `architecture` is the one that `nominal_architecture` guesses for the module, if there is one.
    `shape` is that of the first batch to record, (N, C, H, W).
    """

    def __init__(
        self,
        module: nn.Module,
        architecture: Architecture | None,
        shape: tuple[int, ...],
        device: torch.device,
    ) -> None:
        self.module, self.architecture = module, architecture
        self.shape, self.device = shape[1:], device
        found = self._compiled_call(shape[0])
        if found.recording.may_pass_later:  # a first real call may fill a cache, or import
            self._outputs([module.sigmas[0].item() if isinstance(module, SigmaNetwork) else 0])
            found = self._compiled_call(shape[0])
        self.refusal, self.first_plan = found.recording.refusal, None
        self.ends_in_division = False  # whether the plans leave a last `/ sigma` to the chain
        self.reads_labels = True  # whether it uses the labels before any such division
        if read := found.as_score(module):
            score, self.first_plan = read
            self.ends_in_division = score.divides and self.first_plan is not None
            self.reads_labels = score.reads_labels or score.divides != self.ends_in_division
        elif architecture and not architecture.conditional:
            levels = len(getattr(module, "sigmas", (0, 0)))
            self.reads_labels = not torch.equal(*self._outputs([0, levels - 1]))

    def divisors(self, sigmas: Tensor) -> Tensor | None:
        """What the output is divided by at each level of a chain, to give the score.

        NCSNv2 sees its level only in that last division. So it takes any sigmas, and a fork that
        leaves the division to its sampler gets it here.
        """
        own = getattr(self.module, "sigmas", None)
        if self.architecture is None:
            return torch.as_tensor(own)[: len(sigmas)].cpu() if self.ends_in_division else None
        reads_own = self.reads_labels and not self.architecture.conditional and own is not None
        if reads_own and not same_ladder(as_ladder(own), sigmas):  # type: ignore[arg-type]
            raise ValueError("this fork reads its own .sigmas: assign to them, and pass no sigmas=")
        if self.ends_in_division:
            return sigmas
        is_blind = not self.reads_labels and len(sigmas if own is None else own) > 1
        return sigmas / self.architecture.unit if is_blind else None

    def plan(self, batch: int) -> Plan:
        found = self._compiled_call(batch)
        score, plan = found.as_score(self.module) or (None, None)
        if score is None or plan is None or score.divides != self.ends_in_division:
            cause = found.recording.refusal or "it computes something else"
            raise RuntimeError(f"the module was compiled, but for {batch} images {cause}")
        return plan

    def _compiled_call(self, batch: int) -> CompiledCall:
        known, call = (
            known_module(self.module),
            score_call((batch, *self.shape), self.device, self.module),
        )
        return known.current(self.module, call) or known.record(self.module, call, True)

    @torch.no_grad()
    def _outputs(self, labels: list[float]) -> list[Tensor]:
        """Run the module in plain PyTorch on one fixed image, once for each label."""
        like = next(self.module.parameters(), torch.empty(0, device=self.device))
        x = torch.linspace(0, 1, torch.Size(self.shape).numel()).view(1, *self.shape).to(like)
        outputs = []
        for label in labels:
            with torch.random.fork_rng([x.device] * x.is_cuda):  # so that dropout repeats itself
                outputs.append(self.module(x.clone(), torch.tensor([label], device=x.device)))
        return outputs
