// The steps of normalizing a row, for every kernel that must give a norm's bits.
#pragma once

#include "common/base.h"

namespace cake {

// A row's sum has one order, whatever the geometry: each group of columns is added pairwise, the
// first level by FMA; group g goes into running sum g % 32, and those 32 are added pairwise.
constexpr u32 kSumGroupCols = 256;

struct WeightType {
  bool exists;
  Dtype dtype;
};

CAKE_INLINE constexpr WeightType weight_named(const char* name, Dtype x) {
  return look_up<WeightType>(
      "weight", name, {{"same", {true, x}}, {"fp32", {true, Dtype::kFp32}}, {"none", {false, x}}});
}

// `Math` is GpuMath or CpuMath. `Args` has `cols`, `eps` and `weight_offset`.
template <class Math, class Args, bool kHasWeight, bool kRoundsBeforeWeight>
struct NormSteps {
  using Real = typename Math::Real;

  static CAKE_KERNEL_INLINE float inverse_rms(const Args& args, float sum_of_squares) {
    return 1.0f / square_root(sum_of_squares / float(args.cols) + args.eps);
  }

  static CAKE_KERNEL_INLINE Real normalized(Real x, float inverse) {
    return kRoundsBeforeWeight ? Math::rounded(x * inverse) : x * inverse;
  }

  // A zero offset leaves a weight of -0 as it is.
  static CAKE_KERNEL_INLINE Real factor(const Args& args, Real weight) {
    return kHasWeight ? weight - (0.0f - args.weight_offset) : Real(1.0f);
  }

  static CAKE_KERNEL_INLINE Real weighted(const Args& args, Real value, Real weight) {
    return kHasWeight ? value * factor(args, weight) : value;
  }
};

}  // namespace cake
