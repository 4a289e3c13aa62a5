"""The small NCSN++'s bits a dimension on Fashion-MNIST: python -m bench.likelihood DATA"""

from pathlib import Path

import click

import ncsn_fast
from bench.judge import read_split
from bench.quality import MODELS

IMAGES, COMPARED = 64, 8


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
def main(data):
    model, images = (
        ncsn_fast.load(MODELS["ncsnpp_fashion"][0]),
        read_split(data, "t10k")[0][:IMAGES],
    )
    bits = ncsn_fast.log_likelihood(model, images, seed=0)
    print(f"{bits.mean():.2f} bits a dimension, standard error {bits.std() / IMAGES**0.5:.2f}")
    for changed in ({"seed": 1}, {"seed": 0, "evaluations": 800}):
        moves = ncsn_fast.log_likelihood(model, images[:COMPARED], **changed) - bits[:COMPARED]
        print(f"{changed} moves an image by {moves.square().mean().sqrt():.3f} (rms)")


if __name__ == "__main__":
    main()
