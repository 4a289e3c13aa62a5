"""`method="fast"` against diffusers' solvers on google/ddpm-cifar10-32: accuracy, then time.

    python -m bench.against_diffusers

It needs the network, or the model in the Hugging Face cache, and about eight minutes on two cores.
"""

import json
import time

import diffusers
import torch

import ncsn_fast
from bench import machine
from bench.quality import PICTURES
from ncsn_fast.backends import philox
from ncsn_fast.data.pictures import save_grid
from testbed.workloads import DEVICE

NAME = "google/ddpm-cifar10-32"
IMAGES, TIMED_IMAGES, SEED = 32, 16, 0
BUDGETS, PEERS_BUDGET, CONVERGED = (10, 15, 20), 20, 120
DPM, UNIPC = diffusers.DPMSolverMultistepScheduler, diffusers.UniPCMultistepScheduler
KARRAS = {"use_karras_sigmas": True}
SOLVERS = {
    "DPM-Solver++(2M), Karras": (DPM, KARRAS),
    "DPM-Solver++(2M), even in log sigma": (DPM, {"use_lu_lambdas": True}),
    "DPM-Solver++(3M), Karras": (DPM, KARRAS | {"solver_order": 3}),
    "UniPC, order 2, Karras": (UNIPC, KARRAS),
    "UniPC, order 3, Karras": (UNIPC, KARRAS | {"solver_order": 3}),
    "DEIS, order 3, Karras": (diffusers.DEISMultistepScheduler, KARRAS | {"solver_order": 3}),
}


def solve(unet, solver):
    """From the starts that our chains have."""
    z = philox.normal(torch.tensor([SEED]), torch.arange(IMAGES), philox.START_DRAW, 3 * 32 * 32)
    x, (kind, options) = z.view(-1, 3, 32, 32).to(DEVICE), SOLVERS[solver]
    scheduler = kind.from_pretrained(NAME, **options)
    scheduler.set_timesteps(PEERS_BUDGET)
    for step in scheduler.timesteps:
        x = scheduler.step(unet(x, step).sample, step, x).prev_sample
    return (x / 2 + 0.5).clamp(0, 1).cpu()


def seconds(action):
    start = time.perf_counter()
    action()
    return round(time.perf_counter() - start, 2)


@torch.no_grad()
def main():
    model, unet = ncsn_fast.load(f"hf://{NAME}"), diffusers.UNet2DModel.from_pretrained(NAME)

    def ours(evaluations, n=IMAGES):
        return ncsn_fast.sample(model, n, seed=SEED, method="fast", evaluations=evaluations)

    converged, fast_unet = ours(CONVERGED), ncsn_fast.accelerate(unet.to(DEVICE), frozen=True)
    drawn = {("fast", budget): ours(budget) for budget in BUDGETS}
    drawn |= {(solver, PEERS_BUDGET): solve(fast_unet, solver) for solver in SOLVERS}
    rows = []
    for (solver, evaluations), images in drawn.items():
        grey_levels = 255 * (images - converged).square().mean((1, 2, 3)).sqrt()
        spread = {
            "median": grey_levels.quantile(0.5),
            "mean": grey_levels.mean(),
            "worst": grey_levels.max(),
        }
        rows.append({"solver": solver, "evaluations": evaluations})
        rows[-1] |= {name: round(value.item(), 2) for name, value in spread.items()}
    best = min(rows[len(BUDGETS) :], key=lambda row: row["median"])["solver"]
    shown = converged, drawn["fast", 20], drawn["fast", 15], drawn[best, PEERS_BUDGET]
    save_grid(torch.cat([images[:16] for images in shown]), PICTURES / "ddpm_solvers.png", 16)
    save_grid(drawn["fast", 20], PICTURES / "ddpm_samples.png", 16)

    print(*rows, sep="\n", flush=True)

    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler.from_pretrained(NAME))
    pipeline.set_progress_bar_config(disable=True)
    runs = {
        "ncsn_fast": lambda: ours(PEERS_BUDGET, TIMED_IMAGES),
        "diffusers": lambda: pipeline(TIMED_IMAGES, num_inference_steps=PEERS_BUDGET),
    }
    rounds = [{name: seconds(run) for name, run in runs.items()} for _ in range(3)]
    times = {name: [taken[name] for taken in rounds] for name in runs}
    text = json.dumps(
        {"machine": machine.describe(), "grey levels": rows, "seconds": times}, indent=1
    )
    (machine.RESULTS / "against_diffusers.json").write_text(text + "\n")
    print(times)


if __name__ == "__main__":
    main()
