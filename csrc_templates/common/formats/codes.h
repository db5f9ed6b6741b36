// E4M3 and E2M1 codes, for processors that have no instruction for them.
#pragma once

#include "common/base.h"

namespace cake {

// Rounds to E4M3 and saturates.
CAKE_KERNEL_INLINE u32 encode_e4m3(float x) {
  const u32 sign = bits_of(x) >> 24 & 0x80;
  const int magnitude = bits_of(x) & 0x7FFFFFFF;
  // Adding 2^14 leaves the last mantissa bit worth 2^-9, which is the subnormals' step.
  const int subnormal = bits_of(float_from(magnitude) + 0x1p14f) & 0xFF;
  const int normal = ((magnitude + 0x7FFFFu + (magnitude >> 20 & 1)) >> 20) - ((127 - 7) << 3);
  const int code = max(min(subnormal, 8), min(normal, 0x7E));
  return magnitude > 0x7F800000 ? 0x7F : code | sign;
}

// The code's bits, as the top of a float's, are its value over 2^120.
CAKE_KERNEL_INLINE float decode_e4m3(u32 code) {
  const u32 magnitude = code & 0x7F;
  return float_from((magnitude == 0x7F ? 0x7FC00000 : magnitude << 20) | (code & 0x80) << 24) *
         0x1p120f;
}

// Rounds to E2M1 and saturates. NaN becomes 6, as in Blackwell's instruction. The code of v is the
// least of 2v, v + 2, v / 2 + 4 and 7, rounded to an integer, which adding 2^23 does.
CAKE_KERNEL_INLINE u32 encode_e2m1(float x) {
  const float v = float_from(min<int>(bits_of(x) & 0x7FFFFFFF, bits_of(6.0f)));
  const float code = min(min(v * 2 + 0x1p23f, v + (0x1p23f + 2)), v * 0.5f + (0x1p23f + 4));
  return (bits_of(code) & 7) | (x == x ? bits_of(x) >> 28 & 8 : 0);
}

}  // namespace cake
