"""The training loop: steps, with checkpoints and reports between them."""

import math
import os
import sys
import time
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ncsn_fast.backends.failures import whole_error
from ncsn_fast.checkpoint.save import describe_exactly
from ncsn_fast.models.sigma_network import Network
from ncsn_fast.models.weight_checks import WeightsNotFinite
from ncsn_fast.processes import Place
from ncsn_fast.progress import progress_bar
from ncsn_fast.sampling.space import ChainSpace
from ncsn_fast.training.batches import Batches
from ncsn_fast.training.learner import Learner
from ncsn_fast.training.reports import write_report
from ncsn_fast.training.run import Run

CHECKPOINT_SECONDS = 60
LOSS_CHECK_STEPS = 20  # reading the loss makes a GPU wait
MOST_WORKERS = 8
REPORT_ATTEMPTS = 2
# How often the loss is printed when there is no progress bar.
FEWEST_LINES, MOST_STEPS_A_LINE = 20, 1000


class Loop:
    def __init__(
        self, run: Run, model: Network, batches: Batches, place: Place, compile: bool
    ) -> None:
        self.run, self.batches, self.place = run, batches, place
        self.description = describe_exactly(model)
        self.space = ChainSpace(
            self.description.architecture.input_transform, model.sampling.data_range
        )
        self.learner = Learner(
            model,
            batches.recipe,
            place.device,
            compile=compile,
            share=batches.share,
            distributed=place.world > 1,
        )
        self.board: Any = None  # a TensorBoard writer
        self.losses: list[Tensor] = []
        self.saved_at = time.monotonic()

    def train(self, checkpoint_every: int | None, report_every: int, progress: bool | None) -> None:
        learner, steps, leads = self.learner, self.batches.recipe.steps, self.place.rank == 0
        if learner.step > steps:
            raise ValueError(f"{self.run.folder} is at step {learner.step}, past steps={steps}")

        def is_reported(step: int) -> bool:
            return leads and report_every > 0 and (step % report_every == 0 or step == steps)

        speaks = leads and progress is not False
        if speaks and learner.step:
            print(f"resuming {self.run.folder} at step {learner.step} of {steps}", file=sys.stderr)
        log_every = min(MOST_STEPS_A_LINE, max(1, steps // FEWEST_LINES))
        if learner.step and is_reported(learner.step):
            self._report()  # a kill may have come between the checkpoint and its report
        with progress_bar(
            leads and progress, total=steps, initial=learner.step, unit=" steps"
        ) as bar:
            for x in self._loader(range(learner.step, steps)):
                x = self.space.from_data(x.to(self.place.device, non_blocking=True))
                try:
                    self.losses.append(learner.take_step(x))
                except WeightsNotFinite:  # `accelerate` checks the weights before each step
                    raise self._diverged("weights are") from None
                bar.update()
                step = learner.step
                report = is_reported(step)
                overdue = time.monotonic() > self.saved_at + CHECKPOINT_SECONDS
                due = step % checkpoint_every == 0 if checkpoint_every else overdue
                # The first save follows step 1, so a run that fails at once leaves the folder free.
                save = leads and (due or report or step in (1, steps))
                log = speaks and bar.disable and (step % log_every == 0 or step == steps)
                if save or log or len(self.losses) == LOSS_CHECK_STEPS:
                    loss = f"{self._mean_loss():.4g}"
                    bar.set_postfix(loss=loss, refresh=False)
                if log:
                    print(f"step {step} of {steps}: loss {loss}", file=sys.stderr, flush=True)
                if save:
                    self._save()
                if report:
                    self._report()

    def _loader(self, steps: range) -> DataLoader[Tensor]:
        on_cpu = self.place.device.type == "cpu"
        needs_workers = not on_cpu and not self.batches.images.in_memory
        return DataLoader(
            self.batches,
            batch_size=None,
            sampler=steps,
            num_workers=min(MOST_WORKERS, os.cpu_count() or 1) if needs_workers else 0,
            pin_memory=self.place.device.type == "cuda",
            generator=torch.Generator(),  # or the loader would advance torch's global generator
        )

    def _mean_loss(self) -> float:
        """Return and log the mean loss since the last call. Raises an error if it is not finite."""
        loss = torch.stack(self.losses).mean().item()
        self.losses.clear()
        if not math.isfinite(loss):
            raise self._diverged("loss is")
        if self.board:
            self.board.add_scalar("loss", loss, self.learner.step)
        return loss

    def _save(self) -> None:
        if not all(tensor.isfinite().all() for tensor in self.learner.tensors().values()):
            raise self._diverged("weights or gradients are")
        self.run.save(self.learner, self.description, self.batches.images.scale)
        self.saved_at = time.monotonic()

    def _diverged(self, what: str) -> FloatingPointError:
        advice = (
            f". {self.run.path} keeps the last good state: fine-tune from it with a smaller "
            "learning_rate"
        )
        return FloatingPointError(
            f"the {what} not finite by step {self.learner.step}" + advice * self.run.path.exists()
        )

    def _report(self) -> None:
        """Write the report for this step. No failure of it may stop the run or its resumption."""
        step, held_out = self.learner.step, self.batches.held_out
        # Each attempt creates a marker file, which stays if the process is killed, as for lack of
        # memory. After REPORT_ATTEMPTS such kills, a resumed run skips this report.
        marks = [self.run.folder / f".report_{step}_attempt_{k}" for k in range(REPORT_ATTEMPTS)]
        try:
            if unused := [mark for mark in marks if not mark.exists()]:
                unused[0].touch()
                x = self.space.from_data(self.batches.images.batch(held_out)) if held_out else None
                write_report(self.run.reports, step, self.learner.average.eval(), x, self.board)
        except Exception as error:
            warnings.warn(
                f"the report at step {step} failed, and training goes on: {whole_error(error)}",
                stacklevel=1,
            )
        self.learner.model.train()  # without an EMA copy, the report put this model in eval mode
        for mark in marks:
            mark.unlink(missing_ok=True)
