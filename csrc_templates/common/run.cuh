// Neighbouring values that one thread holds.
#pragma once

#include "common/float_pair.cuh"

namespace cake {

using ptx::Access;
using ptx::Words;

template <Dtype kDtype, int N>
struct Run : Words<N * bytes_of(kDtype) / 4> {
  static constexpr int kWords = N * bytes_of(kDtype) / 4;

  // Values 2i and 2i + 1.
  CAKE_DEVICE FloatPair pair(int i) const {
    const u32* const word = this->word;
    if constexpr (kDtype == Dtype::kBf16) {
      return {ptx::low(word[i]), ptx::high(word[i])};
    } else if constexpr (kDtype == Dtype::kFp16) {
      return {ptx::widen_f16(word[i]), ptx::widen_f16(word[i] >> 16)};
    } else {
      return {float_from(word[2 * i]), float_from(word[2 * i + 1])};
    }
  }

  CAKE_DEVICE void set_pair(int i, FloatPair x) {
    u32* const word = this->word;
    if constexpr (kDtype == Dtype::kBf16) {
      word[i] = ptx::round_to_bf16x2(x.low, x.high);
    } else if constexpr (kDtype == Dtype::kFp16) {
      word[i] = ptx::round_to_f16x2(x.low, x.high);
    } else {
      word[2 * i] = bits_of(x.low), word[2 * i + 1] = bits_of(x.high);
    }
  }
};

template <Dtype kDtype>
CAKE_DEVICE float widen(u32 bits) {
  return Run<kDtype, 2>{{{bits}}}.pair(0).low;
}

template <Dtype kDtype>
CAKE_DEVICE Bits<kDtype> narrow(float x) {
  Run<kDtype, 2> run;
  run.set_pair(0, x);
  return run.word[0];
}

template <Dtype kDtype, int N>
CAKE_DEVICE Run<kDtype, 2 * N> join(const Run<kDtype, N>& first, const Run<kDtype, N>& second) {
  Run<kDtype, 2 * N> both;
#pragma unroll
  for (int i = 0; i < first.kWords; ++i) {
    both.word[i] = first.word[i], both.word[first.kWords + i] = second.word[i];
  }
  return both;
}

// Adds neighbours, then neighbouring sums, and so on.
template <int N>
CAKE_DEVICE float sum_pairwise(float (&terms)[N]) {
#pragma unroll
  for (int step = 1; step < N; step *= 2) {
#pragma unroll
    for (int i = 0; i < N; i += 2 * step) terms[i] += terms[i + step];
  }
  return terms[0];
}

}  // namespace cake
