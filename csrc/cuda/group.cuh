// Eight channels of one pixel, in fp32 registers.
#pragma once

#include "layout.cuh"

#define NCSN_EACH(i) _Pragma("unroll") for (int i = 0; i < kGroupChannels; ++i)

namespace ncsn {

struct Group {
  float values[kGroupChannels];

  NCSN_DEVICE float& operator[](int i) { return values[i]; }
  NCSN_DEVICE float operator[](int i) const { return values[i]; }

  static NCSN_DEVICE Group load(const float* source) {
    const float4 low = reinterpret_cast<const float4*>(source)[0],
                 high = reinterpret_cast<const float4*>(source)[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  static NCSN_DEVICE Group unpack(uint4 bits) {
    const float2 a = unpack_halves(bits.x), b = unpack_halves(bits.y), c = unpack_halves(bits.z),
                 d = unpack_halves(bits.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
  }

  NCSN_DEVICE uint4 pack() const {
    return {pack_halves(values[0], values[1]), pack_halves(values[2], values[3]),
            pack_halves(values[4], values[5]), pack_halves(values[6], values[7])};
  }

  // NaN passes through each, so that an overflow always reaches the network's output.
  NCSN_DEVICE void activate(Activation kind) {
    if (kind == Activation::elu) {
      NCSN_EACH (i) values[i] = values[i] < 0 ? fast_exp(values[i]) - 1 : values[i];
    } else if (kind == Activation::swish) {
      NCSN_EACH (i) values[i] = fast_divide(values[i], 1 + fast_exp(-values[i]));
    } else if (kind != Activation::none) {
      const float slope = kind == Activation::lrelu ? 0.2f : 0;
      NCSN_EACH (i) values[i] = values[i] < 0 ? slope * values[i] : values[i];
    }
  }
};

}  // namespace ncsn
