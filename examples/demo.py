"""Sample the bundled model, and save a grid: python examples/demo.py samples.png"""

import sys

import ncsn_fast

if __name__ == "__main__":
    images = ncsn_fast.sample("fashion", n=36, seed=0, progress=True)
    ncsn_fast.save_images(images, sys.argv[1], columns=12)
    print(f"wrote {sys.argv[1]}")
