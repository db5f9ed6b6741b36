// What an epilogue works with: a warp's accumulators for 16 rows, and their places in memory.
#pragma once

#include "common/gemm/problem.h"
#include "common/projection.h"
#include "common/run.cuh"

namespace cake::gemm {

// A lane stores chunks of 8 columns: in each of two rows, one of every 32 columns. Chunk i is in
// row i % 2. The result's width is a multiple of 8, and its rows start at multiples of 16 bytes.
template <Dtype kDtype>
class Fragment {
 public:
  using Chunk = Run<kDtype, 8>;

  CAKE_DEVICE Fragment(Tile tile, u32 rows, u32 cols)
      : rows_(rows), cols_(cols), row_(tile.m + threadIdx.x % kWarpSize / 4), col_(tile.n) {}

  // A lane's share of 32 columns of its two rows as wgmma leaves it: a pair of each eight, rounded.
  struct Group {
    Chunk row[2];
  };

  // It leaves the accumulators as they are, or ptxas may serialize every wgmma (C7515).
  CAKE_DEVICE Group rounded(const float* accumulators, int group, Bias bias = {}) const {
    const float* const sums = accumulators + 16 * group;
    Group found;
    if (bias.data) {
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        const u16* const two = bias.at(min(col_ + 32 * group + 8 * p, cols_ - 8) + 2 * quarter());
        const FloatPair pair = Run<kDtype, 2>{{{two[0] | u32(two[1]) << 16}}}.pair(0);
#pragma unroll
        for (int r = 0; r < 2; ++r)
          found.row[r].set_pair(
              p, {sums[4 * p + 2 * r] + pair.low, sums[4 * p + 2 * r + 1] + pair.high});
      }
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) found.row[i % 2].set_pair(i / 2, {sums[2 * i], sums[2 * i + 1]});
    }
    return found;
  }

  // A row's four lanes trade such pairs, so that each has a chunk.
  static CAKE_DEVICE Chunk transposed(Chunk pairs) {
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
      const bool upper = quarter() & distance;
#pragma unroll
      for (int low = 0; low < 4; ++low) {
        if (low & distance) continue;
        u32 &first = pairs.word[low], &second = pairs.word[low + distance];
        const u32 received = __shfl_xor_sync(~0u, upper ? first : second, distance);
        first = upper ? received : first;
        second = upper ? second : received;
      }
    }
    return pairs;
  }

  CAKE_DEVICE Chunk load(Rows rows, int chunk) const {
    return {ptx::load_if<Access::kReadWrite, 16>(has(chunk), at(rows, chunk))};
  }

  // All kCols columns, with any bias.
  template <int kCols>
  CAKE_DEVICE void store_all(Rows rows, const float* accumulators, Bias bias) const {
#pragma unroll
    for (int g = 0; g < kCols / 32; ++g) {
      const Group group = rounded(accumulators, g, bias);
#pragma unroll
      for (int r = 0; r < 2; ++r) store(rows, 2 * g + r, transposed(group.row[r]));
    }
  }

  // Null rows are not stored.
  CAKE_DEVICE void store(Rows rows, int chunk, Chunk values) const {
    ptx::store_if(rows.data && has(chunk), at(rows, chunk), values);
  }

  // The four lanes of row 0 or 1 ask for its lines, of a tile that is `cols` wide. In `rows`, a
  // column may be several `values`.
  CAKE_DEVICE void prefetch(Rows rows, int which, int cols, int values = 1) const {
    const u32 col = col_ * values + quarter() * kBoxCols;
    if (quarter() < cols * values / kBoxCols && row(which) < rows_ && col < cols_ * values)
      ptx::prefetch_to_l2(rows.at(row(which), col));
  }

  // The same with no bias, to `rows` that hold the result's transpose.
  template <int kCols>
  CAKE_DEVICE void store_all_transposed(Rows rows, const float* accumulators) const {
    const u32 line = threadIdx.x % kWarpSize / 4;
    const u32 row = row_ - line + quarter() % 2 * 8, col = col_ + quarter() / 2 * 8 + line;
#pragma unroll
    for (int left = 0; left < kCols; left += 16) {
      const float* const sums = accumulators + left / 2;
      Chunk squares;
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        squares.set_pair(p, {sums[2 * p], sums[2 * p + 1]});
        squares.word[p] = ptx::movmatrix_trans(squares.word[p]);
      }
      ptx::store_if(row < rows_ && col + left < cols_, rows.at(col + left, row),
                    transposed(squares));
    }
  }

 protected:
  static CAKE_DEVICE u32 quarter() { return threadIdx.x % 4; }

  CAKE_DEVICE u32 row(int chunk) const { return row_ + chunk % 2 * 8; }
  CAKE_DEVICE u32 col(int chunk) const { return col_ + 8 * quarter() + chunk / 2 * 32; }
  CAKE_DEVICE bool has_group(int group) const { return col_ + 32 * group < cols_; }
  CAKE_DEVICE bool has(int chunk) const { return row(chunk) < rows_ && col(chunk) < cols_; }
  CAKE_DEVICE u16* at(Rows rows, int chunk) const {
    return rows.at(row(chunk), col(0)) + chunk / 2 * 32;
  }

  const u32 rows_, cols_;  // where the result ends
  const u32 row_, col_;
};

}  // namespace cake::gemm
