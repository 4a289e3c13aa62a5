"""Builds the API reference from the docstrings, as build/reference/index.html."""

import warnings
from pathlib import Path

import pdoc

import ncsn_fast

if __name__ == "__main__":
    # pdoc reads the module's own names, and these are otherwise imported on first use.
    vars(ncsn_fast).update({name: getattr(ncsn_fast, name) for name in ncsn_fast.__all__})
    # It only warns of a name or a type that it cannot resolve.
    warnings.filterwarnings("error", category=UserWarning, module="pdoc")
    pdoc.render.configure(docformat="google", show_source=False)
    pdoc.pdoc("ncsn_fast", output_directory=Path("build/reference"))
