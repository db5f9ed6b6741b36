// Which rows of a tile hold tokens, where experts have padding.
#pragma once

#include "gated_act/configured.h"

namespace cake::gated_act {

template <int kRows>
struct LiveRows {
  // Fills the mask, and returns whether any row is live. The whole CTA must call this.
  template <int kThreads>
  static CAKE_DEVICE bool find(const Args& args, u32 matrix, u32 top) {
    bool any = false;
#pragma unroll 1
    for (u32 row = threadIdx.x; row < round_up(kRows, kWarpSize); row += kThreads) {
      const bool live =
          row < kRows && top + row < args.rows && args.experts.is_live(matrix, top + row);
      const u32 word = __ballot_sync(~0u, live);
      if (row % kWarpSize == 0) words()[row / kWarpSize] = word;
      any |= live;
    }
    return __syncthreads_or(any);
  }

  // A bit for each of the N rows from `first` on, which is a multiple of N.
  template <int N>
  static CAKE_DEVICE u32 mask(u32 first) {
    constexpr u32 kAll = ~0u >> (32 - N);
    return config::skip_padding ? words()[first / 32] >> first % 32 & kAll : kAll;
  }

  template <int N = 1>
  static CAKE_DEVICE bool any(u32 first) {
    if constexpr (N <= 32)
      return mask<N>(first) != 0;
    else
      return any<N / 2>(first) || any<N / 2>(first + N / 2);
  }

  template <int N>
  static CAKE_DEVICE bool all(u32 first) {
    if constexpr (N == 32)
      return mask<N>(first) == ~0u;
    else
      return all<N / 2>(first) && all<N / 2>(first + N / 2);
  }

 private:
  static CAKE_DEVICE u32* words() {
    __shared__ u32 words[ceil_div(kRows, 32)];
    return words;
  }
};

}  // namespace cake::gated_act
