// Neighbouring values that one thread holds, and their largest magnitude.
#pragma once

#include "common/elements.h"
#include "common/float_pair.cuh"
#include "common/ptx.cuh"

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

// The largest magnitude so far, or NaN. 16-bit values are compared two at a time, and FP16 as if it
// were BF16: magnitudes are in the order of their bits, and what is NaN as BF16 is NaN as FP16.
template <Dtype kDtype, int kArch>
class Amax {
 public:
  CAKE_DEVICE explicit Amax(u32 least_bits = 0) : bits_(least_bits) {}

  template <int N>
  CAKE_DEVICE void add(const Run<kDtype, N>& run) {
#pragma unroll
    for (int i = 0; i < run.kWords; ++i) add_word(run.word[i]);
  }

  template <int kLanes>
  CAKE_DEVICE void share_among_lanes() {
#pragma unroll
    for (int lanes = 1; lanes < kLanes; lanes *= 2) add_word(__shfl_xor_sync(~0u, bits_, lanes));
  }

  // For a number of lanes that is known only at run time.
  CAKE_DEVICE void share_among_lanes(u32 count) {
#pragma unroll
    for (int lanes = 1; lanes < kWarpSize; lanes *= 2) {
      if (lanes < count) add_word(__shfl_xor_sync(~0u, bits_, lanes));
    }
  }

  // Among threads of one threadIdx.y. `slots` is a word of shared memory for each warp.
  CAKE_DEVICE void share_in_team(u32* slots) {
    const u32 lane = threadIdx.x % kWarpSize, most = __reduce_max_sync(~0u, bits());
    if (lane == 0) slots[threadIdx.x / kWarpSize] = most;
    __syncthreads();
    bits_ = __reduce_max_sync(~0u, lane < blockDim.x / kWarpSize ? slots[lane] : 0);
  }

  // A 16-bit magnitude is in both halves.
  CAKE_DEVICE u32 bits() const {
    if constexpr (kDtype == Dtype::kFp32)
      return bits_;
    else
      return ptx::magnitude(ptx::max_magnitude<kArch>(bits_, ptx::swap_halves(bits_)));
  }

  CAKE_DEVICE float value() const { return widen<kDtype>(bits()); }

 private:
  CAKE_DEVICE void add_word(u32 word) {
    if constexpr (kDtype == Dtype::kFp32) {
      bits_ = max(bits_, word & 0x7FFFFFFF);
    } else {
      bits_ = ptx::max_magnitude<kArch>(bits_, word);
    }
  }

  u32 bits_;
};

}  // namespace cake
