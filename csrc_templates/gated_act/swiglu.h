// SwiGLU and its gradients, one rounded FP32 operation a step, as docs/numerics.md lists them.
#pragma once

#include "common/base.h"

namespace cake::gated_act {

constexpr float kMinusLog2E = -1.4426950408889634f;

// One element's results before rounding: the activation, or the gradients of gate and of up.
struct Parts {
  float value[2];
};

// `s` is sigmoid(gate), which each device computes in its own way.
template <bool kBackward>
CAKE_KERNEL_INLINE Parts swiglu(float gate, float s, float up, float grad) {
  const float act = gate * s;
  if constexpr (kBackward) {
    const float slope = fused_multiply_add(act, 1.0f - s, s);
    return {{slope * grad * up, act * grad}};
  } else {
    return {{act * up}};
  }
}

}  // namespace cake::gated_act
