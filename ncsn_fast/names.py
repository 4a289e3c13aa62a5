"""The values of the options that take a name. The command line reads them without loading torch."""

from typing import Literal

Method = Literal["langevin", "fast", "consistent", "predictor_corrector", "ancestral"]
Precision = Literal["fp32", "fp16", "fp8"]
BackendName = Literal["cpu", "triton", "cuda", "torch"]
Layout = Literal["nchw", "nhwc", "nhw"]

Activation = Literal["elu", "relu", "lrelu", "swish"]
Padding = Literal["zeros", "circular", "circular_ends"]
InputTransform = Literal["logit", "rescaled"]

Family = Literal["ncsnv2", "ncsn", "ncsnpp"]
Depth = Literal["shallow", "base", "deeper", "deepest"]
Loss = Literal["denoising", "sliced"]
Preset = Literal[
    "ncsn-mnist",
    "ncsn-cifar10",
    "ncsnv2-cifar10",
    "ncsnv2-celeba",
    "ncsnv2-church",
    "ncsnv2-bedroom",
    "ncsnv2-ffhq",
    "ncsnpp-cifar10",
    "ncsnpp-cifar10-deep",
]
