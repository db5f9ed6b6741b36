// Turns a tile of 16-bit values through shared memory: rows go in, runs of a column come out.
#pragma once

#include "common/ptx.cuh"

namespace cake {

// The tile is stored in chunks of 8 columns. A warp takes a chunk's columns out in strips of
// 4 * kRun rows: lane 4c + q gets column c, from row q * kRun on.
template <int kRows, int kCols, int kRun>
struct Transposer {
  static constexpr int kChunks = kCols / 8, kStripRows = 4 * kRun;

  ptx::Words<4>* chunks;

  template <int N>
  CAKE_DEVICE void put(u32 row, u32 chunk, ptx::Words<N> values) const {
    static_assert(N == 4, "a chunk is 8 columns");
    *at(row, chunk) = values;
  }

  CAKE_DEVICE ptx::Words<kRun / 2> take(u32 first_row, u32 chunk) const {
    // ldmatrix hands lane q rows 2q and 2q + 1 of each matrix. Choosing the matrices' rows like
    // this makes those consecutive rows of the tile.
    const u32 lane = threadIdx.x % kWarpSize;
    const u32 row = first_row + lane % 8 / 2 * kRun + lane / 8 * 2 + lane % 2;
    ptx::Words<kRun / 2> run;
#pragma unroll
    for (int i = 0; i < kRun / 8; ++i) {
      const ptx::Words<4> eight = ptx::load_matrices_transposed(at(row + 8 * i, chunk));
#pragma unroll
      for (int j = 0; j < 4; ++j) run.word[4 * i + j] = eight.word[j];
    }
    return run;
  }

 private:
  // The eight rows of a matrix get different keys, and so different banks.
  CAKE_DEVICE ptx::Words<4>* at(u32 row, u32 chunk) const {
    const u32 key = (row / kRun % 4 + row % 2 * 4) % kChunks;
    return chunks + row * kChunks + (chunk ^ key);
  }
};

}  // namespace cake
