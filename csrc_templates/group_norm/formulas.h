// The arithmetic that the CPU and the GPU share.
#pragma once

#ifdef __CUDACC__
#include "common/run.cuh"
#else
#include "common/cpu_math.h"
#endif

#include "config.h"
#include "group_norm/problem.h"

namespace cake::group_norm {

constexpr Dtype kDtype = dtype_named(config::dtype);
constexpr bool kBackward = config::backward;
using Element = Bits<kDtype>;

// Forward's sums over `count` values of a group: of d = x - center, and of d^2.
struct Moments {
  float count, center, first, second;
};

// Two sums. Backward's for a group are of g = grad * weight, and of g times the normalized x.
struct alignas(8) Pair {
  float first, second;

  CAKE_KERNEL_INLINE Pair operator+(Pair other) const {
    return {first + other.first, second + other.second};
  }
};

CAKE_KERNEL_INLINE float vector_at(const Args& args, const void* vector, u32 channel, float usual) {
  if (!vector) return usual;
  if (args.fp32_vectors) return static_cast<const float*>(vector)[channel];
  return widen<kDtype>(static_cast<const Element*>(vector)[channel]);
}

CAKE_KERNEL_INLINE Stats stats_of(Moments sums, float eps) {
  const float offset = sums.first / sums.count, mean = sums.center + offset;
  const float variance = max(sums.second / sums.count - offset * offset, 0.0f);
  return {mean, offset - (mean - sums.center), 1.0f / square_root(variance + eps)};
}

// A channel's part of the weight's gradient, from its sums of grad and of grad * (x - mean).
CAKE_KERNEL_INLINE float weight_grad_of(Stats stats, float grad_sum, float product_sum) {
  return (product_sum - stats.rest * grad_sum) * stats.inverse_std;
}

// Within a channel of a sample, the result is affine in x, and its gradient in x and grad.
struct Affine {
  float mean, slope, shift, grad_slope;

  static CAKE_KERNEL_INLINE Affine of_forward(Stats stats, float weight, float bias) {
    const float slope = stats.inverse_std * weight;
    return {stats.mean, slope, bias - stats.rest * slope};
  }

  // The means are the group's two sums, over its count.
  static CAKE_KERNEL_INLINE Affine of_backward(Stats stats, float weight, float first_mean,
                                               float second_mean) {
    const float inverse = stats.inverse_std, slope = -second_mean * inverse * inverse;
    return {stats.mean, slope, -first_mean * inverse - stats.rest * slope, inverse * weight};
  }

  CAKE_KERNEL_INLINE float operator()(float x, float grad) const {
    const float of_x = fused_multiply_add(x - mean, slope, shift);
    return kBackward ? fused_multiply_add(grad, grad_slope, of_x) : of_x;
  }
};

}  // namespace cake::group_norm
