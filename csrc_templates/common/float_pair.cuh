// Two floats that are computed on together. Every operation rounds to nearest, once.
#pragma once

#include "common/ptx.cuh"

namespace cake {

struct FloatPair {
  float low, high;

  CAKE_DEVICE FloatPair(float both = 0) : low(both), high(both) {}
  CAKE_DEVICE FloatPair(float low, float high) : low(low), high(high) {}

  template <class Function>
  CAKE_DEVICE FloatPair map(Function f) const {
    return {f(low), f(high)};
  }
};

// Data-centre Blackwell and Rubin have one instruction for both halves. Their bandwidth leaves few
// issue slots an element, so there it counts.
#if __CUDA_ARCH__ >= 1000 && __CUDA_ARCH__ < 1200

CAKE_DEVICE u64 packed(FloatPair a) { return ptx::pack(a.low, a.high); }
CAKE_DEVICE FloatPair unpacked(u64 bits) { return {float_from(bits), float_from(bits >> 32)}; }

CAKE_DEVICE FloatPair operator*(FloatPair a, FloatPair b) {
  return unpacked(ptx::multiply_f32x2(packed(a), packed(b)));
}
CAKE_DEVICE FloatPair operator-(FloatPair a, FloatPair b) {
  return unpacked(ptx::subtract_f32x2(packed(a), packed(b)));
}
CAKE_DEVICE FloatPair fused_multiply_add(FloatPair a, FloatPair b, FloatPair c) {
  return unpacked(ptx::multiply_add_f32x2(packed(a), packed(b), packed(c)));
}

#else

CAKE_DEVICE FloatPair operator*(FloatPair a, FloatPair b) {
  return {a.low * b.low, a.high * b.high};
}
CAKE_DEVICE FloatPair operator-(FloatPair a, FloatPair b) {
  return {a.low - b.low, a.high - b.high};
}
CAKE_DEVICE FloatPair fused_multiply_add(FloatPair a, FloatPair b, FloatPair c) {
  return {fused_multiply_add(a.low, b.low, c.low), fused_multiply_add(a.high, b.high, c.high)};
}

#endif

}  // namespace cake
