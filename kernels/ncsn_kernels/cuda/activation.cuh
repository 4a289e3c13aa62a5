// The activations, in forms that pass NaN on, so that an overflow always reaches the output.
#pragma once

#include "ptx.cuh"

NCSN_DEVICE float elu(float x) { return x < 0 ? __expf(x) - 1 : x; }
NCSN_DEVICE float relu(float x) { return x < 0 ? 0 : x; }
NCSN_DEVICE float lrelu(float x) { return x < 0 ? 0.2f * x : x; }
NCSN_DEVICE float swish(float x) { return __fdividef(x, 1 + __expf(-x)); }
