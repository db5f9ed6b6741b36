// The form and options of this program, and its steps, as the CUDA and CPU kernels see them.
#pragma once

#include "config.h"
#include "rms_norm/problem.h"

namespace cake::rms_norm {

constexpr Dtype kDtype = dtype_named(config::dtype);
constexpr Dtype kWeightDtype = weight_named(config::weight, kDtype).dtype;
constexpr bool kHasWeight = weight_named(config::weight, kDtype).exists;
constexpr Format kFormat = format_named(config::format);
constexpr int kBlock = kFormat.block;

using Element = Bits<kDtype>;
using WeightElement = Bits<kWeightDtype>;
using Scales = ScalesOf<kFormat>;

CAKE_KERNEL_INLINE float inverse_rms(const Args& args, float sum_of_squares) {
  return 1.0f / sqrtf(sum_of_squares / float(args.cols) + args.eps);
}

CAKE_KERNEL_INLINE Scales scales_of(const Args& args) {
  return {args.scales, ScaleCount::of(kFormat, args.rows, args.cols), args.layout};
}

CAKE_KERNEL_INLINE float given_scale(const Args& args) {
  return kFormat.takes_scale() && args.given_scale ? *args.given_scale : 1;
}

template <class Math>
struct Steps {
  using Real = typename Math::Real;

  static CAKE_KERNEL_INLINE Real plus(Real a, Real b) { return fused_multiply_add(a, 1.0f, b); }

  static CAKE_KERNEL_INLINE Real input(Real x, Real residual) {
    if (!config::adds) return x;
    return config::round_sum ? Math::rounded(plus(x, residual)) : plus(x, residual);
  }

  static CAKE_KERNEL_INLINE Real normalized(Real x, float inverse) {
    return config::round_before_weight ? Math::rounded(x * inverse) : x * inverse;
  }

  // A zero offset leaves a weight of -0 as it is.
  static CAKE_KERNEL_INLINE Real weighted(const Args& args, Real value, Real weight) {
    return kHasWeight ? value * (weight - (0.0f - args.weight_offset)) : value;
  }
};

}  // namespace cake::rms_norm
