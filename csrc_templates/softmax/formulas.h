// Each form as its passes over one held row, for both devices.
#pragma once

#include "config.h"
#include "softmax/problem.h"
#ifdef __CUDACC__
#include "common/gpu_math.cuh"
#else
#include "common/cpu_math.h"
#endif

namespace cake::softmax {

constexpr Kind kKind = kind_named(config::kind);
constexpr Dtype kDtype = dtype_named(config::dtype);
using held::Sums;

CAKE_KERNEL_INLINE float infinity() { return float_from(0x7F800000); }

struct Spec {
  using Args = softmax::Args;
  static constexpr int kInputs = 1 + config::backward;
  static constexpr Dtype kDtype = softmax::kDtype, kSecondDtype = kDtype;
  static constexpr bool kPaddingIsNeutral = true;

  static CAKE_KERNEL_INLINE float padding(const Args& args) {
    return config::backward ? 0 : args.sign * -infinity();
  }
  static CAKE_KERNEL_INLINE float masked_result() {
    return kKind == Kind::kLog && !config::backward ? -infinity() : 0;
  }
};

// `larger` keeps a NaN.
#ifdef __CUDACC__
using Math = GpuMath<kDtype>;
CAKE_DEVICE float exp2(float t) { return ptx::exp2_approx(t); }
CAKE_DEVICE float larger(float a, float b) { return ptx::max_keeping_nan(a, b); }
#else
using Math = CpuMath<kDtype>;
CAKE_INLINE float larger(float a, float b) { return (a > b) | (a != a) ? a : b; }

// For t <= 0. It stays in FP32, where CpuMath's works in float64 to round correctly.
CAKE_INLINE float exp2(float t) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves a biased exponent in the low bits
  const float x = max(t, -127.0f), shifted = x + kRounder;
  const float r = (x - (shifted - kRounder)) * float(1 / kLog2E);
  float series = 0, coefficient = 1.0f / 5040;  // e^r, from 1 / 7! down
#pragma GCC unroll 8
  for (int n = 7; n >= 2; coefficient *= n--) series = series * r + coefficient;
  return ((series * r + 1) * r + 1) * float_from(bits_of(shifted) << 23);
}
#endif

// Partial results

struct Top {
  float first = -infinity();

  CAKE_KERNEL_INLINE void merge(Top other) { first = larger(first, other.first); }
};

struct TopTwo {
  float first = -infinity(), second = -infinity();

  CAKE_KERNEL_INLINE void add(float x) {
    second = larger(second, min(first, x));
    first = larger(first, x);
  }
  CAKE_KERNEL_INLINE void merge(TopTwo other) {
    add(other.first);
    second = larger(second, other.second);
  }
};

template <class Row>
CAKE_KERNEL_INLINE float max_of(Row& row, float own) {
  return row.reduce(own, -infinity(), [](auto lanes, float each) {
    lanes.reduce([](float a, float b) { return larger(a, b); }, each);
    return each;
  });
}

// Forward

// The maximum is subtracted before the scale is applied, so a large offset costs no precision.
template <class Row>
CAKE_KERNEL_INLINE void softmax_forward(const Args& args, Row& row) {
  const float sign = args.sign, magnitude = args.magnitude, exp2_scale = magnitude * float(kLog2E);
  const Top top = row.fold(Top(), [=](Top& own, float x) { own.merge({sign * x}); });
  const float max = max_of(row, top.first);

  const auto below_max = [=](float x) { return fused_multiply_add(sign, x, -max); };
  const auto exp = [=](float x) { return exp2(below_max(x) * exp2_scale); };
  const auto add = [=](Sums<1>& own, float x) { own.terms[0] += exp(x); };
  const float exp_sum = row.sum(row.fold(Sums<1>(), add)).terms[0];

  if constexpr (kKind == Kind::kLog) {
    const float log_sum = Math::log(exp_sum);
    row.write([=](float x) { return fused_multiply_add(below_max(x), magnitude, -log_sum); });
  } else {
    const float inverse = 1 / exp_sum;
    row.write([=](float x) { return exp(x) * inverse; });
  }
}

// The threshold is where the excesses over it add up to 1. That sum is convex and piecewise linear,
// so Newton's method from below reaches it exactly, once the support stops shrinking. This is
// Michelot's algorithm. The threshold is relative to the maximum, and its last step is kept apart.
template <class Row>
CAKE_KERNEL_INLINE void sparsemax_forward(Row& row) {
  const TopTwo top = row.fold(TopTwo(), [](TopTwo& own, float x) { own.add(x); });
  const float max = max_of(row, top.first);

  float threshold = -1, step = 0, support = infinity();
  for (bool is_shrinking = true; row.any(is_shrinking);) {
    const float next = threshold + step;
    const auto add = [=](Sums<2>& own, float x) {
      const float excess = x - max - next;
      own.merge({{excess > 0 ? excess : 0, excess > 0 ? 1.0f : 0}});
    };
    // Most threads have at most one value in the support, and need no pass.
    Sums<2> own{};
    if (top.second - max > next) {
      own = row.fold(own, add);
    } else {
      add(own, top.first);
    }
    const Sums<2> total = row.sum(own);
    if (is_shrinking) {
      const float excess = total.terms[0], count = total.terms[1];
      is_shrinking = count < support;
      threshold = next, step = (excess - 1) / count, support = count;
    }
  }
  row.write([=](float x) { return larger(x - max - threshold - step, 0); });
}

// Backward, from the result y and its gradient dy

// As a probability nears 1, dy - dot cancels in its column. So there 1 - y is taken as the sum of
// the other probabilities. No column but a dominant one is above that sum.
template <class Row>
CAKE_KERNEL_INLINE void softmax_backward(const Args& args, Row& row) {
  constexpr float kDominant = 0.75f;
  const auto add = [](Sums<3>& own, float y, float dy) {
    const float minor = y > kDominant ? 0 : y;
    own.terms[0] = fused_multiply_add(y, dy, own.terms[0]);
    own.terms[1] = fused_multiply_add(minor, dy, own.terms[1]);
    own.terms[2] += minor;
  };
  const Sums<3> total = row.sum(row.fold(Sums<3>(), add));
  const float dot = total.terms[0], others_dot = total.terms[1], others = total.terms[2];
  row.write([=, scale = args.scale](float y, float dy) {
    return scale * y * (y > others ? fused_multiply_add(dy, others, -others_dot) : dy - dot);
  });
}

template <class Row>
CAKE_KERNEL_INLINE void log_softmax_backward(const Args& args, Row& row) {
  const auto add = [](Sums<1>& own, float, float dy) { own.terms[0] += dy; };
  const float sum = row.sum(row.fold(Sums<1>(), add)).terms[0];
  row.write([=, scale = args.scale](float y, float dy) {
    return scale * fused_multiply_add(exp2(y * float(kLog2E)), -sum, dy);
  });
}

// Outside the support y is 0 or NaN, and so is the gradient.
template <class Row>
CAKE_KERNEL_INLINE void sparsemax_backward(Row& row) {
  const auto add = [](Sums<2>& own, float y, float dy) {
    own.merge({{y > 0 ? dy : 0, y > 0 ? 1.0f : 0}});
  };
  const Sums<2> total = row.sum(row.fold(Sums<2>(), add));
  const float mean = total.terms[0] / total.terms[1];
  row.write([=](float y, float dy) { return y > 0 ? dy - mean : y; });
}

template <class Row>
CAKE_KERNEL_INLINE void compute(const Args& args, Row& row) {
  if constexpr (!config::backward && kKind == Kind::kSparse) {
    sparsemax_forward(row);
  } else if constexpr (!config::backward) {
    softmax_forward(args, row);
  } else if constexpr (kKind == Kind::kSoftmax) {
    softmax_backward(args, row);
  } else if constexpr (kKind == Kind::kLog) {
    log_softmax_backward(args, row);
  } else {
    sparsemax_backward(row);
  }
}

}  // namespace cake::softmax
