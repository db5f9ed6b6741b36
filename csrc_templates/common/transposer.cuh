// Turns a tile through shared memory: rows go in, runs of a column come out.
#pragma once

#include "common/run.cuh"

namespace cake {

// The tile is stored in chunks of 8 columns. A warp takes a chunk's columns out in strips of
// 4 * kRun rows: lane 4c + q gets column c, from row q * kRun on.
template <Dtype kDtype, int kRows, int kCols, int kRun>
struct Transposer {
  static constexpr int kChunks = kCols / 8, kStripRows = 4 * kRun, kSize = kRows * kChunks;

  Words<4>* chunks;  // kSize of them

  CAKE_DEVICE void put(u32 row, u32 chunk, Run<kDtype, 8> values) const {
    *at(row, chunk) = values;
  }
  CAKE_DEVICE Run<kDtype, 8> get(u32 row, u32 chunk) const { return {*at(row, chunk)}; }

  CAKE_DEVICE Run<kDtype, kRun> take(u32 first_row, u32 chunk) const {
    // ldmatrix hands lane q rows 2q and 2q + 1 of each matrix. Choosing the matrices' rows like
    // this makes those consecutive rows of the tile.
    const u32 lane = threadIdx.x % kWarpSize;
    const u32 row = first_row + lane % 8 / 2 * kRun + lane / 8 * 2 + lane % 2;
    Run<kDtype, kRun> run;
#pragma unroll
    for (int i = 0; i < kRun / 8; ++i) {
      const Words<4> eight = ptx::ldmatrix_x4_trans(at(row + 8 * i, chunk));
#pragma unroll
      for (int j = 0; j < 4; ++j) run.word[4 * i + j] = eight.word[j];
    }
    return run;
  }

 private:
  // The eight rows of a matrix get different keys, and so different banks.
  CAKE_DEVICE Words<4>* at(u32 row, u32 chunk) const {
    const u32 key = (row / kRun % 4 + row % 2 * 4) % kChunks;
    return chunks + row * kChunks + (chunk ^ key);
  }
};

// ldmatrix moves 16-bit values, so floats go through as two tiles of halves.
template <int kRows, int kCols, int kRun>
struct Transposer<Dtype::kFp32, kRows, kCols, kRun> {
  using Halves = Transposer<Dtype::kBf16, kRows, kCols, kRun>;
  static constexpr int kChunks = Halves::kChunks, kStripRows = Halves::kStripRows;
  static constexpr int kSize = 2 * Halves::kSize;

  Words<4>* chunks;

  CAKE_DEVICE void put(u32 row, u32 chunk, Run<Dtype::kFp32, 8> values) const {
    Run<Dtype::kBf16, 8> low, high;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      low.word[i] = __byte_perm(values.word[2 * i], values.word[2 * i + 1], kLows);
      high.word[i] = __byte_perm(values.word[2 * i], values.word[2 * i + 1], kHighs);
    }
    half(0).put(row, chunk, low);
    half(1).put(row, chunk, high);
  }

  CAKE_DEVICE Run<Dtype::kFp32, 8> get(u32 row, u32 chunk) const {
    return merge(half(0).get(row, chunk), half(1).get(row, chunk));
  }

  CAKE_DEVICE Run<Dtype::kFp32, kRun> take(u32 first_row, u32 chunk) const {
    return merge(half(0).take(first_row, chunk), half(1).take(first_row, chunk));
  }

 private:
  static constexpr u32 kLows = 0x5410, kHighs = 0x7632;

  CAKE_DEVICE Halves half(int i) const { return {chunks + i * Halves::kSize}; }

  template <int N>
  static CAKE_DEVICE Run<Dtype::kFp32, N> merge(Run<Dtype::kBf16, N> low,
                                                Run<Dtype::kBf16, N> high) {
    Run<Dtype::kFp32, N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values.word[i] = __byte_perm(low.word[i / 2], high.word[i / 2], i % 2 ? kHighs : kLows);
    }
    return values;
  }
};

}  // namespace cake
