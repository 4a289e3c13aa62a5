"""Sample the bundled model, and save a grid."""

import click

import ncsn_fast


@click.command(help=__doc__)
@click.argument("out", default="samples.png")
@click.option("--n", default=36)
def main(out: str, n: int) -> None:
    ncsn_fast.save_images(ncsn_fast.sample("fashion", n, seed=0), out, columns=min(n, 12))
    print(f"wrote {out}")


if __name__ == "__main__":
    main()
