"""Each contender makes a `score(x, labels)` of a model. Peers are as fast as we could make them."""

import copy
import sys
from functools import partial

import torch

from ncsn_fast.models.model import convolutions
from ncsn_fast.training.learner import has_fast_bfloat16
from testbed.official_style import copy_of
from testbed.workloads import DEVICE


def official(model, x):
    """Eager fp32, with torch's defaults: TF32 convolutions on a GPU."""
    return copy_of(model)


def compiled(model, x, dtype, autotune=False):
    """The norm as one affine, channels-last, and `torch.compile` with freezing.

    On a GPU it also uses CUDA graphs. `autotune` is max-autotune, which compiles for minutes.
    """
    torch.compiler.reset()
    module = copy.deepcopy(model).to(memory_format=torch.channels_last).requires_grad_(False)
    options = {
        "freezing": True,
        "max_autotune": autotune,
        "triton.cudagraphs": DEVICE.type == "cuda",
    }
    fast = torch.compile(module, options=options, dynamic=False, fullgraph=True)

    def score(x, labels):
        with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
            return fast(x.contiguous(memory_format=torch.channels_last), labels)

    return score


def openvino(model, x, precision):
    """From the official-style module, whose instance norm OpenVINO has an operation for."""
    return on_openvino(copy_of(model), (x, torch.zeros(len(x), dtype=torch.int64)), precision)


def on_openvino(module, example, precision):
    sys.modules["openvino_telemetry"] = None  # or its converter reports usage over the network
    import openvino as ov

    converted = ov.convert_model(module, example_input=example, input=[t.shape for t in example])
    config = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    request = ov.compile_model(converted, "CPU", config).create_infer_request()

    def score(x, labels):
        return torch.from_numpy(request.infer([x.numpy(), labels.numpy()], share_inputs=True)[0])

    return score


def convolutions_alone(model, x):
    """No score, but a bound on torch: its convolutions in bf16, channels-last, and nothing else."""
    module, calls = copy.deepcopy(model), []

    def note(layer, inputs):
        calls.append((layer, inputs[0].to(torch.bfloat16, memory_format=torch.channels_last)))

    hooks = [layer.register_forward_pre_hook(note) for layer in convolutions(module).values()]
    module(x, 0)
    for hook in hooks:
        hook.remove()
    module.to(torch.bfloat16, memory_format=torch.channels_last)
    by_shape = {h.shape: h for _, h in calls}  # shared, so that they stay in the cache
    calls = [(layer, by_shape[h.shape]) for layer, h in calls]

    def score(x, labels):
        for layer, h in calls:
            layer(h)
        return torch.zeros_like(x)

    return score


if DEVICE.type == "cuda":
    PEERS = {
        "official": official,
        "compile-fp16": partial(compiled, dtype=torch.float16),
        "autotune-fp16": partial(compiled, dtype=torch.float16, autotune=True),
    }
else:
    PEERS = {
        "official": official,
        "compile-fp32": partial(compiled, dtype=torch.float32),
        "openvino-fp32": partial(openvino, precision="f32"),
    }
if DEVICE.type == "cpu" and has_fast_bfloat16(DEVICE):  # emulated, it is slower than fp32
    PEERS |= {
        "compile-bf16": partial(compiled, dtype=torch.bfloat16),
        "openvino-bf16": partial(openvino, precision="bf16"),
        "convs-alone-bf16": convolutions_alone,
    }
