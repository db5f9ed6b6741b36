// Conversions, and what kernels need beyond arithmetic, in forms that the vectorizer takes.
#pragma once

#include "common/base.h"

namespace cake {

template <Dtype kDtype>
CAKE_INLINE float widen(Bits<kDtype> bits) {
  if constexpr (kDtype == Dtype::kFp16) {
    const int magnitude = bits & 0x7FFF;
    const u32 normal = (magnitude << 13) + (magnitude < 0x7C00 ? (127 - 15) << 23 : 0x70000000);
    const u32 subnormal = bits_of(magnitude * 0x1p-24f);
    return float_from((magnitude < 0x400 ? subnormal : normal) | u32(bits & 0x8000) << 16);
  } else {
    return float_from(u32(bits) << (kDtype == Dtype::kBf16 ? 16 : 0));
  }
}

// Rounds to nearest even.
template <Dtype kDtype>
CAKE_INLINE Bits<kDtype> narrow(float x) {
  const u32 bits = bits_of(x);
  if constexpr (kDtype == Dtype::kBf16) {
    return (x == x ? bits + 0x7FFF + (bits >> 16 & 1) : 0x7FFF0000) >> 16;
  } else if constexpr (kDtype == Dtype::kFp16) {
    const int magnitude = bits & 0x7FFFFFFF;
    // Adding 1/2 leaves the last mantissa bit worth 2^-24, which is the subnormals' step.
    const int subnormal = bits_of(float_from(magnitude) + 0.5f) - bits_of(0.5f);
    const int normal = ((magnitude + 0xFFFu + (magnitude >> 13 & 1)) >> 13) - ((127 - 15) << 10);
    const int code = magnitude < (127 - 14) << 23 ? subnormal : min(normal, 0x7C00);
    return x == x ? code | (bits >> 16 & 0x8000) : 0x7FFF;
  } else {
    return bits;
  }
}

template <class T>
CAKE_INLINE void prefetch(const T* first, int count) {
  for (int i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(first + i);
}

// Adds neighbours, then neighbouring sums, and so on, in place.
CAKE_INLINE float sum_pairwise(float* terms, u32 count) {
  for (; count > 1; count = ceil_div(count, 2)) {
    for (u32 i = 0; i < count / 2; ++i) terms[i] = terms[2 * i] + terms[2 * i + 1];
    if (count % 2) terms[count / 2] = terms[count - 1];
  }
  return count ? terms[0] : 0;
}

template <Dtype kDtype>
struct CpuMath {
  using Real = float;

  static CAKE_INLINE float rounded(float x) { return widen<kDtype>(narrow<kDtype>(x)); }

  // Computed in float64 and rounded. As on the GPU, a subnormal result is zero.
  static CAKE_INLINE float exp2(float t) {
    constexpr double kRounder = 0x1.8p52 + 1023;  // leaves a biased exponent in the low bits
    const double x = max(min(t, 129), -127), shifted = x + kRounder;
    const double r = (x - (shifted - kRounder)) * 0.6931471805599453;
    double series = 0, coefficient = 1.0 / 6227020800;  // e^r, from 1 / 13! down
#pragma GCC unroll 14
    for (int n = 13; n >= 0; coefficient *= n--) series = series * r + coefficient;
    return t < -126 ? 0 : float(series * bit_cast<double>(bit_cast<u64>(shifted) << 52));
  }

  static CAKE_INLINE float exp(float x) { return exp2(x * float(kLog2E)); }
  static CAKE_INLINE float log(float x) { return __builtin_logf(x); }
  static CAKE_INLINE float logistic(float t) { return 1.0f / (1.0f + exp2(t)); }
  static CAKE_INLINE float abs(float x) { return __builtin_fabsf(x); }

  // These two keep a NaN.
  static CAKE_INLINE float min(float x, float bound) { return cake::min(x, bound); }
  static CAKE_INLINE float max(float x, float bound) { return cake::max(x, bound); }

  static CAKE_INLINE float if_at_most(float x, float bound, float then, float otherwise) {
    return x <= bound ? then : otherwise;
  }
};

}  // namespace cake
