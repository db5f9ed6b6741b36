// SwiGLU and its gradients, one rounded FP32 operation a step, as docs/numerics.md lists them.
#pragma once

#include "common/base.h"

namespace cake::gated_act {

constexpr float kMinusLog2E = -1.4426950408889634f;

// Results before rounding: the activation, or the gradients of gate and of up.
template <class Real>
struct Parts {
  Real value[2];
};

// `s` is sigmoid(gate), which each device computes in its own way.
template <bool kBackward, class Real>
CAKE_KERNEL_INLINE Parts<Real> swiglu(Real gate, Real s, Real up, Real grad) {
  const Real act = gate * s;
  if constexpr (kBackward) {
    const Real slope = fused_multiply_add(act, 1.0f - s, s);
    return {{slope * grad * up, act * grad}};
  } else {
    return {{act * up}};
  }
}

}  // namespace cake::gated_act
