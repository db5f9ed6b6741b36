// The arithmetic of E4M3 codes and their scales, for both devices.
#pragma once

#include "common/formats/format.h"

namespace cake {

// A block's scale as it is stored, and what its values are multiplied by. That is NaN for a block
// that is not finite, which makes every code NaN.
struct Scale {
  u32 bits;
  float inverse;
};

// MXFP8's scale is 2^e for the smallest e >= -127 with amax <= 448 * 2^e. It is stored as 127 + e,
// or 255 for NaN.
constexpr u32 kLeastMxAmax = 0x04000000;  // 2^-119: any smaller amax has the same scale

// Counting down from 448, which must give 1, borrows from the exponent exactly where the scale
// doubles. amax * 0 is NaN just where the block is not finite.
CAKE_KERNEL_INLINE Scale mx_scale(float amax) {
  const u32 power = (0x43E00000u + 0x3F800000u - max(bits_of(amax), kLeastMxAmax)) & 0x7F800000;
  const float inverse = fused_multiply_add(amax, 0.0f, float_from(power));
  return {u8(254 - (bits_of(inverse) >> 23)), inverse};
}

// How the other formats choose their FP32 scales.
struct ScaleRule {
  static constexpr double kLeastFloor = 1e-30, kGreatestFloor = 1e30;  // so that scales are normal

  float amax_floor;
  u32 dropped_bits;  // the mantissa's, for powers of two

  // `reciprocal` is correctly rounded wherever its argument and its result are normal.
  template <class Reciprocal>
  CAKE_KERNEL_INLINE Scale operator()(float amax, Reciprocal reciprocal) const {
    // One correction makes this the correctly rounded quotient, for every mantissa.
    const float top = max(amax, amax_floor), guess = top * (1.0f / 448);
    const float scale =
        fused_multiply_add(fused_multiply_add(guess, -448.0f, top), 1.0f / 448, guess);
    const u32 bits = scale == scale ? (bits_of(scale) + dropped_bits) & ~dropped_bits : 0x7FC00000;
    return {bits, reciprocal(float_from(bits))};
  }
};

// For a scale that the caller gave, which cannot show that a value was infinite: its code does.
template <class Real>
CAKE_KERNEL_INLINE Real scaled_or_nan(Real x, float inverse) {
  return fused_multiply_add(x, 0.0f, x * inverse);
}

// Rounds to E4M3 and saturates, for processors that have no instruction for it.
CAKE_KERNEL_INLINE u32 encode_e4m3(float x) {
  const u32 sign = bits_of(x) >> 24 & 0x80;
  const int magnitude = bits_of(x) & 0x7FFFFFFF;
  // Adding 2^14 leaves the last mantissa bit worth 2^-9, which is the subnormals' step.
  const int subnormal = bits_of(float_from(magnitude) + 0x1p14f) & 0xFF;
  const int normal = ((magnitude + 0x7FFFFu + (magnitude >> 20 & 1)) >> 20) - ((127 - 7) << 3);
  const int code = max(min(subnormal, 8), min(normal, 0x7E));
  return magnitude > 0x7F800000 ? 0x7F : code | sign;
}

}  // namespace cake
