// The form and options of this program, and its steps, as the CUDA and CPU kernels see them.
#pragma once

#include "common/activations.h"
#include "config.h"
#include "rms_norm/problem.h"

namespace cake::rms_norm {

constexpr Dtype kDtype = dtype_named(config::dtype);
constexpr Format kFormat = format_named(config::format);
constexpr Form kForm{kind_named(config::kind),
                     config::backward,
                     config::adds,
                     kFormat,
                     kDtype,
                     weight_named(config::weight, kDtype),
                     config::bias};
constexpr Dtype kWeightDtype = kForm.weight.dtype;
constexpr bool kHasWeight = kForm.weight.exists, kHasBias = kForm.has_bias();
constexpr bool kGated = kForm.is_gated(), kHasOther = config::adds || kGated;
constexpr bool kGatesFirst = kGated && config::gate_first, kGatesLast = kGated && !kGatesFirst;
constexpr int kBlock = kFormat.block;

using Element = Bits<kDtype>;
using WeightElement = Bits<kWeightDtype>;
using Scales = ScalesOf<kFormat>;

CAKE_KERNEL_INLINE Scales scales_of(const Args& args) {
  return {args.scales, ScaleCount::of(kFormat, args.rows, args.cols), args.layout};
}

CAKE_KERNEL_INLINE float given_scale(const Args& args) {
  return kFormat.takes_scale() && args.given_scale ? *args.given_scale : 1;
}

// A group of columns is normalized as if it were the whole matrix.
CAKE_KERNEL_INLINE Args for_group(Args args, u32 group) {
  const u32 first = group * args.cols;
  const auto shift = [&](StridedRows& rows) { rows.data = rows.at<Element, false>(0, first); };
  shift(args.x), shift(args.other), shift(args.grad), shift(args.out), shift(args.other_out);
  args.weight = static_cast<const WeightElement*>(args.weight) + first;
  if (args.workspace) args.workspace += first;
  return args;
}

// What LayerNorm subtracts.
struct Center {
  float mean = 0, correction = 0;

  // `sum_about(center, round)` adds up the row's deviations from it.
  template <class SumAbout>
  static CAKE_KERNEL_INLINE Center of(const Args& args, SumAbout sum_about) {
    Center center;
    if (kForm.centers()) center.mean = sum_about(center, 0) / float(args.cols);
    if (kForm.corrects_mean()) center.correction = sum_about(center, 1) / float(args.cols);
    return center;
  }
};

template <class Math>
struct Steps : NormSteps<Math, Args, kHasWeight, config::round_before_weight> {
  using Real = typename Math::Real;

  static CAKE_KERNEL_INLINE Real plus(Real a, Real b) { return fused_multiply_add(a, 1.0f, b); }
  static CAKE_KERNEL_INLINE Curve<Real> silu(Real gate) { return Silu::at<Math>(gate); }

  // What is normalized, before it is centered. Backward is given the sum.
  static CAKE_KERNEL_INLINE Real input(Real x, Real other) {
    if (kGatesFirst) return x * silu(other).value;
    if (!config::adds || config::backward) return x;
    return config::round_sum ? Math::rounded(plus(x, other)) : plus(x, other);
  }

  static CAKE_KERNEL_INLINE Real centered(Real x, Center center) {
    if (kForm.corrects_mean()) return x - center.mean - center.correction;
    return kForm.centers() ? x - center.mean : x;
  }

  static CAKE_KERNEL_INLINE Real output(const Args& args, Real x, float inverse, Real weight,
                                        Real bias, Real other) {
    const Real normalized = Steps::normalized(x, inverse);
    if (kHasBias) return fused_multiply_add(normalized, Steps::factor(args, weight), bias);
    const Real result = Steps::weighted(args, normalized, weight);
    return kGatesLast ? result * silu(other).value : result;
  }

  // The gradient of the weighted result, which a gate may follow.
  static CAKE_KERNEL_INLINE Real before_gate(Real grad, Real other) {
    return kGatesLast ? grad * silu(other).value : grad;
  }

  // What backward sums along a row first.
  struct RowTerms {
    Center center;
    float inverse;
    float mean_grad;  // of the gradient behind the weight, for LayerNorm
    float share;      // how much of the centered row that gradient holds
  };
  struct Gradients {
    Real x, gate, weight_factor;  // the weight's term is `before_gate` times the last
  };

  static CAKE_KERNEL_INLINE Gradients gradients(const Args& args, const RowTerms& row, Real x,
                                                Real other, Real weight, Real grad) {
    const Real value = centered(input(x, other), row.center);
    const Real normalized = Steps::normalized(value, row.inverse);
    Real behind = Steps::weighted(args, before_gate(grad, other), weight);
    if (kForm.centers()) behind = behind - row.mean_grad;
    const Real across = fused_multiply_add(value, -row.share, behind);
    const Real inner = fused_multiply_add(across, row.inverse, config::adds ? other : Real(0.0f));
    if (kGatesFirst) return {inner * silu(other).value, inner * x * silu(other).slope, normalized};
    return {inner, grad * Steps::weighted(args, normalized, weight) * silu(other).slope,
            normalized};
  }
};

}  // namespace cake::rms_norm
