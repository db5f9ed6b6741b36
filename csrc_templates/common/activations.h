// Gated activations and their gradients, one rounded FP32 operation a step, as docs/numerics.md
// lists them. `Math` is GpuMath or CpuMath, and its `Real` is a float or a pair of them.
#pragma once

#include "common/adjustments.h"
#include "common/base.h"

namespace cake {

// A function and its derivative at one point.
template <class Real>
struct Curve {
  Real value, slope;
};

struct Silu {
  static constexpr bool kHasAlpha = true;

  template <class Math, class Real>
  static CAKE_KERNEL_INLINE Curve<Real> at(Real g) {
    const Real s = Math::logistic(g * float(-kLog2E)), act = g * s;
    return {act, fused_multiply_add(act, 1.0f - s, s)};
  }

  // g * sigmoid(alpha * g). `step` rounds the two steps that PyTorch has no fused op for.
  template <class Math, class Real, class Step>
  static CAKE_KERNEL_INLINE Curve<Real> at(Real g, float alpha, Step step) {
    const Real s = step(Math::logistic(step(g * alpha) * float(-kLog2E))), act = g * s;
    return {act, fused_multiply_add(act * alpha, 1.0f - s, s)};
  }
};

// (1 + tanh(z)) / 2 is sigmoid(2z), which does not cancel for negative z.
struct GeluTanh {
  static constexpr bool kHasAlpha = false;
  static constexpr double kLinear = 1.5957691216057308, kCubic = 0.044715 * kLinear;  // of 2z

  template <class Math, class Real>
  static CAKE_KERNEL_INLINE Curve<Real> at(Real g) {
    const Real square = g * g;
    const Real t =
        g * fused_multiply_add(square, float(-kLog2E * kCubic), float(-kLog2E * kLinear));
    const Real s = Math::logistic(t), act = g * s;
    // The cap keeps 0 * infinity out of the slope at huge gates.
    const Real inner =
        fused_multiply_add(Math::min(square, 0x1p20f), float(3 * kCubic), float(kLinear));
    return {act, fused_multiply_add(act * (1.0f - s), inner, s)};
  }
};

// The normal distribution's tail beyond |g| is 2 to the power of a polynomial: a minimax fit that
// falls for ever, and is within 7e-8 of the tail. That takes half the instructions of erf.
struct Gelu {
  static constexpr bool kHasAlpha = false;
  static constexpr double kLog2RootTwoPi = 1.3257480647361595;

  template <class Math, class Real>
  static CAKE_KERNEL_INLINE Curve<Real> at(Real g) {
    constexpr float kTail[] = {-8.90447211e-07f, 1.53856599e-05f, -7.08789885e-05f,
                               -0.000411364541f, 0.00740502309f,  -0.0527119152f,
                               -0.459147096f,    -1.15111077f,    -1.0f};
    const Real distance = Math::abs(g);
    Real exponent = kTail[0];
#pragma unroll
    for (int i = 1; i < 9; ++i) exponent = fused_multiply_add(exponent, distance, kTail[i]);
    const Real tail = Math::exp2(exponent), below = Math::if_at_most(g, 0.0f, tail, 1.0f - tail);
    const Real density =
        Math::exp2(fused_multiply_add(g * g, float(-kLog2E / 2), float(-kLog2RootTwoPi)));
    return {g * below, fused_multiply_add(g, density, below)};
  }
};

// max(g, 0), or its square. A NaN stays one.
template <bool kSquared>
struct Relu {
  static constexpr bool kHasAlpha = false;

  template <class Math, class Real>
  static CAKE_KERNEL_INLINE Curve<Real> at(Real g) {
    const Real positive = Math::if_at_most(g, 0.0f, 0.0f, g);
    if (kSquared) return {positive * positive, positive * 2.0f};
    return {positive, Math::if_at_most(g, 0.0f, 0.0f, 1.0f)};
  }
};

enum class ActivationKind { kSilu, kGeluTanh, kGelu, kRelu, kRelu2 };

CAKE_INLINE constexpr ActivationKind activation_named(const char* name) {
  using A = ActivationKind;
  return look_up<A>("activation", name,
                    {{"silu", A::kSilu},
                     {"gelu_tanh", A::kGeluTanh},
                     {"gelu", A::kGelu},
                     {"relu", A::kRelu},
                     {"relu2", A::kRelu2}});
}

// f(gate) * up. Default adjustments change no bit, so `kAdjusted = false` only saves their time.
template <class Math, ActivationKind kKind, bool kAdjusted, bool kMatchEager>
class GatedActivation {
 public:
  using Real = typename Math::Real;
  struct Gradients {
    Real gate, up;
  };

  CAKE_KERNEL_INLINE explicit GatedActivation(const Adjustments& by) : by_(by) {}

  // Marks a result that eager PyTorch would store.
  static CAKE_KERNEL_INLINE Real step(Real x) { return kMatchEager ? Math::rounded(x) : x; }

  CAKE_KERNEL_INLINE Curve<Real> curve(Real gate) const {
    const Curve<Real> f = unrounded_curve(kAdjusted ? Math::min(scaled(gate), limit()) : gate);
    return {step(f.value), f.slope};
  }

  // `f` is curve(gate), which a caller may have from a table.
  CAKE_KERNEL_INLINE Real forward(Curve<Real> f, Real up) const { return f.value * factor(up); }

  CAKE_KERNEL_INLINE Gradients backward(Curve<Real> f, Real gate, Real up, Real grad) const {
    const Real gate_grad =
        kMatchEager ? f.slope * step(grad * factor(up)) : f.slope * grad * factor(up);
    if constexpr (!kAdjusted)
      return {gate_grad, f.value * grad};
    else
      return {within_limit(scaled(gate), step(gate_grad) * by_.gate_scale),
              within_limit(Math::abs(up), f.value * grad)};
  }

 private:
  using A = ActivationKind;
  using Smooth = If<kKind == A::kSilu, Silu, If<kKind == A::kGelu, Gelu, GeluTanh>>;
  using Kind = If<kKind == A::kRelu || kKind == A::kRelu2, Relu<kKind == A::kRelu2>, Smooth>;

  CAKE_KERNEL_INLINE Real scaled(Real gate) const { return step(gate * by_.gate_scale); }
  CAKE_KERNEL_INLINE Real limit() const { return step(by_.limit); }

  CAKE_KERNEL_INLINE Curve<Real> unrounded_curve(Real g) const {
    if constexpr (kAdjusted && Kind::kHasAlpha) {
      const bool is_silu = by_.alpha == 1;
      return Kind::template at<Math>(g, by_.alpha, [=](Real x) { return is_silu ? x : step(x); });
    } else {
      return Kind::template at<Math>(g);
    }
  }

  // Subtracting +0 leaves -0 as it is, which adding it would not.
  CAKE_KERNEL_INLINE Real factor(Real up) const {
    if constexpr (!kAdjusted)
      return up;
    else
      return step(Math::max(Math::min(up, limit()), 0.0f - limit()) - (0.0f - by_.up_offset));
  }

  // As in PyTorch, a clamp gives a NaN no gradient. Where there is no clamp, it has one.
  CAKE_KERNEL_INLINE Real within_limit(Real x, Real gradient) const {
    const bool unlimited = bits_of(by_.limit) == 0x7F800000;
    return Math::if_at_most(unlimited ? 0.0f : x, limit(), gradient, 0.0f);
  }

  const Adjustments by_;
};

}  // namespace cake
