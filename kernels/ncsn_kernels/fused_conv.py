"""Launches the CUDA kernel in cuda/: a convolution with its prologue and its epilogue."""

import ctypes
from ctypes import c_float, c_int, c_uint32, c_uint64, c_void_p
from functools import cache, partial
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from ncsn_kernels.fused_form import (
    SHARED_BYTES,
    STAGE_BYTES,
    TEAM_FILTERS,
    Form,
    FusedConv,
    OwnPrologue,
)
from ncsn_kernels.launch import deferred_compilations
from ncsn_kernels.nvrtc import checked, machine_code

THREADS = 384


class _Norm(ctypes.Structure):
    """As in cuda/layout.cuh."""

    _fields_ = (
        *((name, c_void_p) for name in ("table", "labels")),
        ("statistics", c_void_p * 2),
        ("tiles", c_int * 2),
        *((name, c_int) for name in ("levels", "real_channels", "group_channels")),
        ("epsilon", c_float),
    )


class _Arguments(ctypes.Structure):
    """As in cuda/layout.cuh."""

    _fields_ = (
        ("norm", _Norm),
        *((name, c_void_p) for name in ("source", "appended", "scales", "bias")),
        *((name, c_void_p) for name in ("first", "second", "target", "statistics")),
        *(
            (name, c_int)
            for name in ("images", "bias_step", "activates_source", "activates_target")
        ),
        ("scale", c_float),
    )


def _norm_argument(prologue: OwnPrologue) -> _Norm:
    if (norm := prologue.norm) is None:
        return _Norm()
    return _Norm(
        *(norm.table.data_ptr(), norm.labels.data_ptr()),
        tuple(statistics.data_ptr() for statistics in prologue.statistics),
        tuple(statistics.shape[1] for statistics in prologue.statistics),
        *(len(norm.table), norm.real_channels, norm.real_channels // norm.groups, norm.epsilon),
    )


def fused_conv(layer: FusedConv, form: Form) -> None:
    """On torch's current stream."""
    if (compilations := deferred_compilations()) is not None:
        compilations[form] = partial(machine_code, form.header())
        return
    convolution, epilogue, device = layer.convolution, layer.epilogue, layer.epilogue.target.device
    first, second, *_ = *epilogue.residuals, None, None
    tensors = (
        *(convolution.source, convolution.appended, convolution.scales),
        *(epilogue.bias, first, second, epilogue.target, epilogue.statistics),
    )
    images = len(epilogue.target)
    arguments = _Arguments(
        _norm_argument(layer.prologue),
        *(None if tensor is None else tensor.data_ptr() for tensor in tensors),
        *(images, epilogue.bias.stride(0), bool(layer.prologue.activation), epilogue.activates),
        epilogue.scale,
    )
    weights = _tensor_map(convolution.weight, convolution.stride)
    parameters = (c_void_p * 2)(weights.data_ptr(), ctypes.addressof(arguments))

    starts_early = driver.CUlaunchAttribute()
    starts_early.id = (
        driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    )
    starts_early.value.programmaticStreamSerializationAllowed = 1
    blocks = min(form.jobs(images), torch.cuda.get_device_properties(device).multi_processor_count)
    launch = driver.CUlaunchConfig()
    launch.gridDimX, launch.gridDimY, launch.gridDimZ = blocks, 1, 1
    launch.blockDimX, launch.blockDimY, launch.blockDimZ = THREADS, 1, 1
    launch.sharedMemBytes = SHARED_BYTES
    launch.hStream = driver.CUstream(torch.cuda.current_stream(device).cuda_stream)
    launch.attrs, launch.numAttrs = [starts_early], 1
    checked(driver.cuLaunchKernelEx(launch, _loaded(form, device), ctypes.addressof(parameters), 0))


@cache
def _loaded(form: Form, device: torch.device) -> Any:
    """The kernel, in the context of `device`, which must be the current one."""
    module = checked(driver.cuModuleLoadData(machine_code(form.header())))
    kernel = checked(driver.cuModuleGetFunction(module, b"fused_conv"))
    shared_limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(kernel, shared_limit, SHARED_BYTES))
    return kernel


@cache
def _libcuda() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _tensor_map(weight: Tensor, stride: int) -> Tensor:
    """For TMA: filter 16 a + 2 b + c becomes row 16 a + 8 c + b, as cuda/epilogue.cuh needs."""
    outputs, kernel, _, inputs = weight.shape
    tap_bytes, taps = inputs * weight.itemsize, kernel // stride
    filter_bytes, tap_step = kernel**2 * tap_bytes, stride * tap_bytes
    # From the innermost: a filter's bytes, b, c, a, and the taps of one row. A box may run on into
    # the next tap's weights, which then meet zeros in the halo.
    sizes = filter_bytes - (taps - 1) * tap_step, 8, 2, outputs // 16, taps
    strides = 2 * filter_bytes, filter_bytes, 16 * filter_bytes, tap_step
    box = STAGE_BYTES, 8, 2, TEAM_FILTERS // 16, taps
    # Through ctypes, since the map that cuda.bindings makes lacks the driver's 64-byte alignment.
    tensor_map = torch.empty(128, dtype=torch.uint8, device="cpu")
    status = _libcuda().cuTensorMapEncodeTiled(
        c_void_p(tensor_map.data_ptr()),
        int(driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8),
        len(sizes),
        c_void_p(weight.data_ptr()),
        (c_uint64 * 5)(*sizes),
        (c_uint64 * 4)(*strides),
        (c_uint32 * 5)(*box),
        (c_uint32 * 5)(*[1] * 5),  # the step between elements
        int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B),
        int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    checked((driver.CUresult(status),))
    return tensor_map
