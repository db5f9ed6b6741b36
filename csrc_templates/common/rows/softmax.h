// The online softmax, for both devices: a running maximum, and the sum of exponentials below it.
// `Math` has exp.
#pragma once

#include "common/base.h"
#ifdef __CUDACC__
#include "common/rows/reduce.cuh"
#include "common/run.cuh"
#endif

namespace cake {

constexpr float kLowest = -3.40282347e38f;

// Of some values z. It starts as {kLowest}, so that max is finite even if every z is -infinity.
struct alignas(8) Softmax {
  float max;
  float exp_sum;  // of exp(z - max)

  template <class Math>
  CAKE_KERNEL_INLINE float exp_sum_at(float new_max) const {
    return exp_sum * Math::exp(max - new_max);
  }

  template <class Math>
  CAKE_KERNEL_INLINE Softmax merged(Softmax other) const {
    const float both = cake::max(max, other.max);
    return {both, exp_sum_at<Math>(both) + other.exp_sum_at<Math>(both)};
  }

#ifdef __CUDACC__
  template <class Math, int N>
  CAKE_DEVICE void add(const float (&z)[N]) {
    float new_max = max, exps[N];
#pragma unroll
    for (int i = 0; i < N; i += 2) new_max = fmaxf(new_max, fmaxf(z[i], z[i + 1]));
#pragma unroll
    for (int i = 0; i < N; ++i) exps[i] = Math::exp(z[i] - new_max);
    exp_sum = fused_multiply_add(exp_sum, Math::exp(max - new_max), sum_pairwise(exps));
    max = new_max;
  }

  // For row_reduce. Any `sums` of the caller's are added up in the same shuffles.
  template <class Math, class Lanes, class... Sums>
  CAKE_DEVICE void reduce(Lanes lanes, Sums&... sums) {
    float new_max = max;
    lanes.reduce([](float a, float b) { return fmaxf(a, b); }, new_max);
    *this = {new_max, exp_sum_at<Math>(new_max)};
    lanes.reduce(Plus(), exp_sum, sums...);
  }
#endif
};

}  // namespace cake
