// The tanh of a soft cap, for logits of kDtype on both devices.
#pragma once

#ifdef __CUDACC__
#include "common/gpu_math.cuh"
#else
#include "common/cpu_math.h"
#endif

namespace cake {

#ifdef __CUDACC__

// Of x * scale. The 16-bit formula errs by 5e-7, which is far below a logit's rounding. The
// special-function unit bounds its speed, so the pair shares one reciprocal, and each value's last
// bits depend on the other.
template <Dtype kDtype>
CAKE_DEVICE FloatPair scaled_tanh(FloatPair x, float scale) {
  if (kDtype == Dtype::kFp32) return (x * scale).map([](float each) { return tanhf(each); });
  const FloatPair d = (x * (scale * float(2 * kLog2E))).map([](float exponent) {
    return 1 + ptx::exp2_approx(ptx::min_keeping_nan(exponent, 40));
  });
  return fused_multiply_add(-2 * ptx::reciprocal_approx(d.low * d.high), {d.high, d.low}, 1.0f);
}

#else

// Near zero the quotient would cancel, and the series is quick.
template <Dtype kDtype>
CAKE_INLINE float scaled_tanh(float logit, float scale) {
  const float x = logit * scale, square = x * x;
  const float series =
      1 + square * (-1.0f / 3 +
                    square * (2.0f / 15 + square * (-17.0f / 315 + square * (62.0f / 2835))));
  return square < 0.0625f ? x * series : 1 - 2 / (1 + CpuMath<kDtype>::exp(2 * x));
}

#endif

}  // namespace cake
