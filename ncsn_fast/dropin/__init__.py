"""One-line replacements for the official score network and sampling loop."""
