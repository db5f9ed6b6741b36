// What kernels need of the GPU beyond arithmetic. CpuMath is its twin.
#pragma once

#include "common/run.cuh"

namespace cake {

template <Dtype kDtype>
struct GpuMath {
  using Real = FloatPair;

  static CAKE_DEVICE Real rounded(Real x) {
    Run<kDtype, 2> run;
    run.set_pair(0, x);
    return run.pair(0);
  }

  static CAKE_DEVICE Real exp2(Real t) { return t.map(ptx::exp2_approx); }

  static CAKE_DEVICE Real exp(Real x) { return exp2(x * float(kLog2E)); }
  static CAKE_DEVICE float exp(float x) { return ptx::exp2_approx(x * float(kLog2E)); }
  static CAKE_DEVICE float log(float x) { return logf(x); }

  // 1 / (1 + 2^t), correctly rounded, with no branch for large t.
  static CAKE_DEVICE Real logistic(Real t) {
    const Real minus_d = -1.0f - exp2(t);
    // The factors keep the estimate out of the range that the instruction flushes to zero.
    const Real estimate = 0.25f * (-0.25f * minus_d).map(ptx::reciprocal_approx);
    // One Newton step. An infinite d makes it NaN, which saturates to the right answer, 0.
    const Real error = fused_multiply_add(minus_d, estimate, 1.0f);
    return {ptx::fma_saturated(estimate.low, error.low, estimate.low),
            ptx::fma_saturated(estimate.high, error.high, estimate.high)};
  }

  static CAKE_DEVICE Real abs(Real x) { return {fabsf(x.low), fabsf(x.high)}; }

  // These two keep a NaN.
  static CAKE_DEVICE Real min(Real x, Real bound) {
    return {ptx::min_keeping_nan(x.low, bound.low), ptx::min_keeping_nan(x.high, bound.high)};
  }
  static CAKE_DEVICE Real max(Real x, Real bound) {
    return {ptx::max_keeping_nan(x.low, bound.low), ptx::max_keeping_nan(x.high, bound.high)};
  }

  static CAKE_DEVICE Real if_at_most(Real x, Real bound, Real then, Real otherwise) {
    return {x.low <= bound.low ? then.low : otherwise.low,
            x.high <= bound.high ? then.high : otherwise.high};
  }
};

}  // namespace cake
