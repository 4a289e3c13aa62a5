// One warpgroup brings the halos into shared memory, through the norm and the activation.
#pragma once

#include "activation.cuh"
#include "layout.cuh"
#include "norm.cuh"

constexpr int kVectorInputs = 8;  // 16 bytes of fp16
constexpr int kPixelVectors = kSteps * kStepBytes / kOperandBytes / kVectorInputs;
constexpr int kPixelsAPass = kWarpgroup / kPixelVectors;
constexpr int kPasses = divide_up(kHaloPixels, kPixelsAPass);
// A thread loads one batch of vectors while it works on the one before.
constexpr int kBatches = divide_up(kPasses, 6), kBatchPasses = divide_up(kPasses, kBatches);
constexpr int kOutside = -1;

// The pixel of the source that a pixel of the halo shows, or kOutside.
NCSN_DEVICE int source_pixel(const Job& job, const Stage& stage, u32 halo_pixel) {
  const u32 strip_row = halo_pixel / kHaloColumns;
  const int column = strip_row % kStrips * kStripColumns + halo_pixel % kHaloColumns;
  int y = kStride * (job.top + strip_row / kStrips) + stage.odd_rows - kPadding;
  int x = kStride * (job.left + column) + stage.odd_columns - kPadding;
  if (kCircular) {
    y += y < 0 ? kSourceHeight : y >= kSourceHeight ? -kSourceHeight : 0;
    x += x < 0 ? kSourceWidth : x >= kSourceWidth ? -kSourceWidth : 0;
  }
  const bool inside = halo_pixel < kHaloPixels && u32(y) < kSourceHeight && u32(x) < kSourceWidth;
  return inside ? y * kSourceWidth + x : kOutside;
}

// The norm and the activation of one thread's 8 channels.
struct Prologue {
  alignas(16) float scale[kVectorInputs], shift[kVectorInputs];

  NCSN_DEVICE Prologue(const Affine* affine, int channel) {
#pragma unroll
    for (int i = 0; i < kVectorInputs; ++i) scale[i] = 1, shift[i] = 0;
    if (!affine || channel >= kInputs) return;
#pragma unroll
    for (int i = 0; i < kVectorInputs; i += 4) {
      reinterpret_cast<float4&>(scale[i]) =
          reinterpret_cast<const float4&>(affine->scales[channel + i]);
      reinterpret_cast<float4&>(shift[i]) =
          reinterpret_cast<const float4&>(affine->shifts[channel + i]);
    }
  }

  // In fp8 the result is the first 8 bytes.
  NCSN_DEVICE uint4 operator()(uint4 vector, bool activates) const {
    const HalfPair pairs[] = {vector.x, vector.y, vector.z, vector.w};
    float x[kVectorInputs];
#pragma unroll
    for (int i = 0; i < kVectorInputs; i += 2) {
      const float2 pair = to_floats(pairs[i / 2]);
      x[i] = pair.x * scale[i] + shift[i];
      x[i + 1] = pair.y * scale[i + 1] + shift[i + 1];
    }
    if (activates) {
#pragma unroll
      for (float& value : x) value = NCSN_BEFORE(value);
    }
    if (!kFp8) {
      return {to_halves(x[0], x[1]), to_halves(x[2], x[3]), to_halves(x[4], x[5]),
              to_halves(x[6], x[7])};
    }
    // The hardware would clip. One NaN in a pixel spoils every sum that the pixel enters.
    float largest = 0;
#pragma unroll
    for (float value : x) largest = fmaxf(largest, fabsf(value));
    if (largest > kLargestE4m3) x[0] = not_a_number();
    return {to_e4m3(x[0], x[1]) | to_e4m3(x[2], x[3]) << 16,
            to_e4m3(x[4], x[5]) | to_e4m3(x[6], x[7]) << 16};
  }
};

// One thread's share of a halo: the same 8 channels of every kPixelsAPass-th pixel.
class Batch {
 public:
  int image;

  NCSN_DEVICE void load(const Arguments& arguments, const Cursor<kBatches>& cursor) {
    const Job job(cursor.job);
    const Stage stage(cursor.stage);
    const int channel = stage.channel + own_channel();
    const bool is_appended = kAppendedInputs > 0 && channel >= kFirstInputs;
    const bool is_real = kInputs % (kPixelVectors * kVectorInputs) == 0 || channel < kInputs;
    const int pixel_step = is_appended ? kAppendedInputs : kFirstInputs;
    const Half* source = is_appended
                             ? job.image_in<kSourcePixels * kAppendedInputs>(arguments.appended)
                             : job.image_in<kSourcePixels * kFirstInputs>(arguments.source);
    source += is_appended ? channel - kFirstInputs : channel;
    image = job.image, channel_ = channel;
    first_pixel_ = threadIdx.x / kPixelVectors + cursor.part * kBatchPasses * kPixelsAPass;
    inside_ = 0;
#pragma unroll
    for (int pass = 0; pass < kBatchPasses; ++pass) {
      const int pixel = source_pixel(job, stage, first_pixel_ + pass * kPixelsAPass);
      vectors_[pass] = {};
      if (is_real && pixel != kOutside) {
        vectors_[pass] = load_ahead(source + pixel * pixel_step);
        inside_ |= 1 << pass;
      }
    }
  }

  NCSN_DEVICE void store(const Arguments& arguments, const Affine& affine, char* halo) const {
    const Prologue prologue(arguments.norm.table ? &affine : nullptr, channel_);
    const u32 byte = own_channel() * kOperandBytes;
    char* own = halo + byte / kPlanePixelBytes * kPlaneBytes + byte % kPlanePixelBytes;
    const u32 to_change = kFp8 || arguments.norm.table || arguments.activates_source ? inside_ : 0;
#pragma unroll
    for (int pass = 0; pass < kBatchPasses; ++pass) {
      const u32 pixel = first_pixel_ + pass * kPixelsAPass;
      uint4 x = vectors_[pass];
      if (to_change >> pass & 1) x = prologue(x, arguments.activates_source);
      if (pixel >= kHaloPixels) continue;
      if (kFp8) {
        *reinterpret_cast<uint2*>(own + pixel * kPlanePixelBytes) = {x.x, x.y};
      } else {
        *reinterpret_cast<uint4*>(own + pixel * kPlanePixelBytes) = x;
      }
    }
  }

 private:
  static NCSN_DEVICE u32 own_channel() { return threadIdx.x % kPixelVectors * kVectorInputs; }

  uint4 vectors_[kBatchPasses];
  int channel_;
  u32 first_pixel_, inside_;  // a bit for each pass
};

NCSN_DEVICE void stage_halos(const Arguments& arguments, HaloRing& ring, Affine& affine) {
  int normalised_image = -1;
  HaloRing::Place place;
  Cursor<kBatches> cursor;
  Batch next;
  next.load(arguments, cursor);
  while (cursor.job < job_count(arguments)) {
    if (arguments.norm.table && next.image != normalised_image) {
      work_out_norm(arguments.norm, normalised_image = next.image, affine);
    }
    const Batch batch = next;
    cursor.advance();
    if (cursor.job < job_count(arguments)) next.load(arguments, cursor);
    batch.store(arguments, affine, ring.wait_to_fill(place));
    if (cursor.part == 0) {
      publish_shared_writes();
      __syncwarp();
      if (threadIdx.x % kWarp == 0) ring.filled[place.slot].arrive();
      place.advance();
    }
  }
}
