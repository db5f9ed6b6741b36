// What a token's log-probability and its extras need of a part of its row, for both devices. Parts
// are merged in any grouping: threads, tiles of a GEMM, slices of a head, or ranks.
#pragma once

#include "common/rows/soft_cap.h"
#include "common/rows/softmax.h"

namespace cake {

CAKE_KERNEL_INLINE float minus_infinity() { return float_from(0xFF800000); }

// z = y * scale, where y is the logit or, with a soft cap, its tanh. Only differences of y are
// scaled, which saves an instruction and keeps the precision of a row that is far from zero.
struct LogitTransform {
  float cap_scale;   // y = tanh(logit * cap_scale)
  float log2_scale;  // scale * log2(e)

  // A `softcap` of 0 is none.
  static CAKE_INLINE LogitTransform of(double logit_scale, double softcap, double temperature) {
    if (softcap == 0) return {0, float(logit_scale / temperature * kLog2E)};
    return {float(logit_scale / softcap), float(softcap / temperature * kLog2E)};
  }

  CAKE_KERNEL_INLINE float scale() const { return log2_scale * float(1 / kLog2E); }

  // `Real` is a FloatPair on a GPU, and a float on the CPU.
  template <Dtype kDtype, bool kCapped, class Real>
  CAKE_KERNEL_INLINE Real y(Real logit) const {
    return kCapped ? scaled_tanh<kDtype>(logit, cap_scale) : logit;
  }

  // exp(z - max z) = 2^exponent.
  struct Term {
    float exp, exponent;
  };

  // The exponent stops where the exponential is flushed, so a masked class's product of them is 0.
  CAKE_KERNEL_INLINE Term term(float y, float max) const {
    constexpr float kFlushed = -128;
#ifdef __CUDACC__
    const float exponent = ptx::max_keeping_nan((y - max) * log2_scale, kFlushed);
    return {ptx::exp2_approx(exponent), exponent};
#else
    const float exponent = cake::max((y - max) * log2_scale, kFlushed);
    return {CpuMath<Dtype::kFp32>::exp2(exponent), exponent};
#endif
  }
};

// The sums of exponentials are over the target's rivals. With the target's own term among them,
// which is 1 where it is the maximum, a log-probability near zero would be rounded away.
struct alignas(16) TokenPartial {
  // Keeps the sum finite where classes are masked with the lowest float.
  static constexpr float kSumScale = 0x1p-32f;

  float max;           // of y, with the target's. It is finite even if every y is -infinity.
  float target;        // its y, or 0 if another part has it
  float exp_sum;       // of the rivals' Term::exp
  float exponent_sum;  // of their exp * exponent, for the entropy

  // Without kAllExtras, these stay as they are in `empty()`.
  float square_sum;  // of the rivals' exp^2
  float sum;         // of every y * kSumScale
  float best_logit;  // the largest, before any cap, whose rounding could make or break a tie
  u32 predicted;     // the first class that has it, in the whole vocabulary

  static CAKE_KERNEL_INLINE TokenPartial empty() {
    return {kLowest, 0, 0, 0, 0, 0, minus_infinity()};
  }

  // The same sums, below a larger maximum.
  CAKE_KERNEL_INLINE TokenPartial rescaled(float new_max, LogitTransform transform) const {
    const auto [factor, shift] = transform.term(max, new_max);
    TokenPartial result = *this;
    result.max = new_max;
    result.exp_sum = exp_sum * factor;
    result.exponent_sum = fused_multiply_add(exp_sum, shift, exponent_sum) * factor;
    result.square_sum = square_sum * factor * factor;
    return result;
  }

  template <bool kAllExtras>
  CAKE_KERNEL_INLINE TokenPartial merged(TokenPartial other, LogitTransform transform) const {
    const float both = cake::max(max, other.max);
    const TokenPartial a = rescaled(both, transform), b = other.rescaled(both, transform);
    TokenPartial result = empty();
    result.max = both;
    result.target = a.target + b.target;
    result.exp_sum = a.exp_sum + b.exp_sum;
    result.exponent_sum = a.exponent_sum + b.exponent_sum;
    if constexpr (kAllExtras) {
      const bool b_wins = b.best_logit > a.best_logit ||
                          (b.best_logit == a.best_logit && b.predicted < a.predicted);
      result.square_sum = a.square_sum + b.square_sum;
      result.sum = a.sum + b.sum;
      result.best_logit = b_wins ? b.best_logit : a.best_logit;
      result.predicted = b_wins ? b.predicted : a.predicted;
    }
    return result;
  }

#ifdef __CUDACC__
  // Merges those of some Lanes, as row_reduce asks. Each lane gets the result.
  template <bool kAllExtras, class Lanes>
  CAKE_DEVICE TokenPartial reduced(Lanes lanes, LogitTransform transform) const {
    const auto larger = [](float a, float b) { return fmaxf(a, b); };
    float new_max = max;
    lanes.reduce(larger, new_max);
    TokenPartial result = rescaled(new_max, transform);
    lanes.reduce(Plus(), result.target, result.exp_sum, result.exponent_sum);
    if constexpr (kAllExtras) {
      lanes.reduce(Plus(), result.square_sum, result.sum);
      lanes.reduce(larger, result.best_logit);
      if (best_logit != result.best_logit) result.predicted = ~0u;
      lanes.reduce([](u32 a, u32 b) { return cake::min(a, b); }, result.predicted);
    } else {
      result.square_sum = 0;
    }
    return result;
  }
#endif
};

static_assert(sizeof(TokenPartial) == 32);

// A target as a class of the whole vocabulary. One that is negative or huge becomes one that no
// part has.
CAKE_INLINE constexpr u32 target_class(i64 target) { return u64(target) >> 31 ? ~0u : u32(target); }

#ifdef __CUDACC__

// The partial of a thread's N logits, in 7 instructions each, or 11 with kAllExtras, and the cap's.
// `class_of(i)` rises with i. With kRagged, the logits of classes from `end` on are left out.
template <Dtype kDtype, bool kCapped, bool kAllExtras, bool kRagged = false, int N, class ClassOf>
CAKE_DEVICE TokenPartial token_partial(const float (&logits)[N], ClassOf class_of, u32 target,
                                       LogitTransform transform, u32 end = 0) {
  static_assert(N % 2 == 0);
  constexpr int kChains = N < 8 ? 1 : N < 32 ? 2 : 4;  // independent, to hide latency
  const auto has = [&](int i) { return !kRagged || class_of(i) < end; };
  const auto largest = [&](const float (&values)[N], float least) {
    float chains[kChains];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float value = has(i) ? values[i] : minus_infinity();
      chains[i % kChains] = i < kChains ? value : fmaxf(chains[i % kChains], value);
    }
#pragma unroll
    for (int i = 1; i < kChains; ++i) chains[0] = fmaxf(chains[0], chains[i]);
    return fmaxf(chains[0], least);
  };

  TokenPartial partial = TokenPartial::empty();
  if constexpr (kAllExtras) {
    partial.best_logit = largest(logits, minus_infinity());
    int best = 0;
#pragma unroll
    for (int i = N - 1; i >= 0; --i) best = logits[i] == partial.best_logit ? i : best;
    partial.predicted = class_of(best);
  }

  float y[N], sums[kChains]{};
#pragma unroll
  for (int i = 0; i < N; i += 2) {
    const FloatPair given{has(i) ? logits[i] : 0, has(i + 1) ? logits[i + 1] : 0};
    const FloatPair pair = transform.y<kDtype, kCapped>(given);
    y[i] = pair.low, y[i + 1] = pair.high;
  }
#pragma unroll
  for (int i = 0; i < N; ++i)
    sums[i % kChains] = fused_multiply_add(has(i) ? y[i] : 0, partial.kSumScale, sums[i % kChains]);
  if (kAllExtras) partial.sum = sum_pairwise(sums);
  partial.max = largest(y, kLowest);

  // Few threads have the target, so the others only test for it once.
  if (__builtin_expect(target - class_of(0) <= class_of(N - 1) - class_of(0), false)) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (class_of(i) == target && has(i)) partial.target = y[i], y[i] = minus_infinity();
    }
  }

  float exps[kChains]{}, exponents[kChains]{}, squares[kChains]{};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const int chain = i % kChains;
    const auto [exp, exponent] = transform.term(has(i) ? y[i] : minus_infinity(), partial.max);
    exps[chain] += exp;
    exponents[chain] = fused_multiply_add(exp, exponent, exponents[chain]);
    if (kAllExtras) squares[chain] = fused_multiply_add(exp, exp, squares[chain]);
  }
  partial.exp_sum = sum_pairwise(exps);
  partial.exponent_sum = sum_pairwise(exponents);
  if (kAllExtras) partial.square_sum = sum_pairwise(squares);
  return partial;
}

#endif

}  // namespace cake
