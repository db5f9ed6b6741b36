// What the formulas need beyond arithmetic, on either device. `max` keeps a NaN in x.
#pragma once

#ifdef __CUDACC__
#include "common/ptx.cuh"
#else
#include "common/rows/soft_cap.h"
#endif

namespace cake::divergence {

#ifdef __CUDACC__

struct Math {
  static CAKE_DEVICE float exp2(float x) { return ptx::exp2_approx(x); }
  static CAKE_DEVICE float tanh(float x) { return tanhf(x); }
  static CAKE_DEVICE float max(float x, float bound) { return ptx::max_keeping_nan(x, bound); }
  static CAKE_DEVICE float abs(float x) { return fabsf(x); }
  static CAKE_DEVICE float log2(float x) { return log2f(x); }
  static CAKE_DEVICE float fast_log2(float x) { return ptx::log2_approx(x); }
};

#else

struct Math : CpuMath<Dtype::kFp32> {
  static CAKE_INLINE float log2(float x) { return __builtin_log2f(x); }

  // Of a normal number above zero, in a form that the vectorizer takes. With its mantissa m near 1,
  // ln m = 2 atanh((m - 1) / (m + 1)).
  static CAKE_INLINE float fast_log2(float x) {
    const int exponent = int(bits_of(x) - bits_of(0.70710678f)) >> 23;
    const float mantissa = float_from(bits_of(x) - (u32(exponent) << 23));
    const float s = (mantissa - 1) / (mantissa + 1), s2 = s * s;
    const float series = 1 + s2 * (1.0f / 3 + s2 * (1.0f / 5 + s2 * (1.0f / 7 + s2 / 9)));
    return x == x ? exponent + float(2 * kLog2E) * s * series : x;
  }

  static CAKE_INLINE float tanh(float x) { return scaled_tanh<Dtype::kFp32>(x, 1); }
};

#endif

}  // namespace cake::divergence
