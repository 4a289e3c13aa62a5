"""The samplers, and what is built on them: inpainting, restoration and likelihoods."""
