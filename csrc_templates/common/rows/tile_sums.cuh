// The sums of several rows at once, for lanes that each hold a few chunks of every one.
#pragma once

#include "common/rows/reduce.cuh"

namespace cake {

// A reduce-scatter: at each step a lane hands half of its sums to its partner and takes over the
// other half. That needs few shuffles, and leaves each lane one row's division and square root.
// The order is pairwise over the lanes, then over the chunks. The whole warp must call these.
template <int kLanes, int kRows, int kChunks = 1>
struct TileSums {
  static constexpr int kTerms = kRows * kChunks;
  static_assert(kTerms <= kLanes && kLanes <= kWarpSize);

  // Lane i gets the sum over the lanes of `terms[i % kTerms]`.
  static CAKE_DEVICE float of_terms(float (&terms)[kTerms]) {
#pragma unroll
    for (int distance = 1; distance < kTerms; distance *= 2) {
      const bool is_upper = threadIdx.x & distance;
#pragma unroll
      for (int i = 0; i < kTerms; i += 2 * distance) {
        const float lower = terms[i], upper = terms[i + distance];
        terms[i] = is_upper ? upper : lower;
        terms[i] += __shfl_xor_sync(~0u, is_upper ? lower : upper, distance);
      }
    }
    float sum = terms[0];
#pragma unroll
    for (int distance = kTerms; distance < kLanes; distance *= 2)
      sum += __shfl_xor_sync(~0u, sum, distance);
    return sum;
  }

  // The sum of this lane's row. Chunk c of row r has `terms[r * kChunks + c]`.
  static CAKE_DEVICE float of_own_row(float (&terms)[kTerms]) {
    return Lanes<kChunks>::sum(of_terms(terms));
  }

  // What the lanes of `row` made of its sum.
  static CAKE_DEVICE float from_row(int row, float value) {
    return kRows == 1 ? value : __shfl_sync(~0u, value, row * kChunks, kLanes);
  }
};

}  // namespace cake
