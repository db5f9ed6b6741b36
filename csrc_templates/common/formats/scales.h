// How a block's maximum becomes its scale, on both devices.
#pragma once

#include "common/formats/codes.h"
#include "common/formats/format.h"

namespace cake {

// A block's scale as it is stored, and what its values are multiplied by. That is NaN for a block
// that is not finite, which makes every E4M3 code NaN.
struct Scale {
  u32 bits;
  float inverse;
};

// An MX scale is 2^e for the smallest e >= -127 with amax <= top * 2^e, where top is the largest
// code. It is stored as 127 + e, or 255 for NaN.
template <const Format& kFormat>
struct MxScale {
  static constexpr u32 kOne = 0x3F800000, kExponent = 0x7F800000;
  static constexpr u32 kTop = kFormat.is_fp4() ? 0x40C00000 : 0x43E00000;  // 6 or 448
  static constexpr u32 kLeastAmax = (kTop & kExponent) - kOne;  // any less has the same scale

  // Counting down from the top, which must give 1, borrows from the exponent exactly where the
  // scale doubles. amax * 0 is NaN just where the block is not finite.
  static CAKE_KERNEL_INLINE Scale of(float amax) {
    const u32 power = (kTop + kOne - max(bits_of(amax), u32(kLeastAmax))) & kExponent;
    const float inverse = fused_multiply_add(amax, 0.0f, float_from(power));
    return {u8(254 - (bits_of(inverse) >> 23)), inverse};
  }
};

// How FP32 scales are chosen.
struct ScaleRule {
  static constexpr double kLeastFloor = 1e-30, kGreatestFloor = 1e30;  // so that scales are normal

  static constexpr double kUsualFloor = 1e-10;

  float amax_floor = kUsualFloor;
  u32 dropped_bits = 0;  // the mantissa's, for powers of two

  // `Math::reciprocal` is correctly rounded wherever its argument and its result are normal.
  template <class Math>
  CAKE_KERNEL_INLINE Scale of(float amax) const {
    // One correction makes this the correctly rounded quotient, for every mantissa.
    const float top = max(amax, amax_floor), guess = top * (1.0f / 448);
    const float scale =
        fused_multiply_add(fused_multiply_add(guess, -448.0f, top), 1.0f / 448, guess);
    const u32 bits = scale == scale ? (bits_of(scale) + dropped_bits) & ~dropped_bits : 0x7FC00000;
    return {bits, Math::reciprocal(float_from(bits))};
  }
};

// For a scale that the caller gave, which cannot show that a value was infinite: its code does.
template <class Real>
CAKE_KERNEL_INLINE Real scaled_or_nan(Real x, float inverse) {
  return fused_multiply_add(x, 0.0f, x * inverse);
}

// NVFP4's scale is an E4M3 code, under the caller's `global` scale.
template <class Math>
CAKE_KERNEL_INLINE Scale nvfp4_scale(float amax, float global) {
  constexpr float kLargest = 0x1.fffffep127f;
  const u32 code = Math::encode_e4m3(scaled_or_nan(amax, global * (1.0f / 6)));
  return {code, min(1.0f / (Math::decode_e4m3(code) * (1.0f / global)), kLargest)};
}

// For a format of any scope but kTensor. `Math` has a device's `reciprocal`, and its E4M3.
template <const Format& kFormat, class Math>
CAKE_KERNEL_INLINE Scale scale_of(float amax, const ScaleRule& rule, float global) {
  if constexpr (kFormat.scale == ScaleType::kE8M0) {
    return MxScale<kFormat>::of(amax);
  } else if constexpr (kFormat.scale == ScaleType::kE4M3) {
    return nvfp4_scale<Math>(amax, global);
  } else {
    return rule.of<Math>(amax);
  }
}

}  // namespace cake
