// What an epilogue works with: a warp's accumulators for 16 rows, and their places in memory.
#pragma once

#include "common/gemm/problem.h"
#include "common/projection.h"
#include "common/run.cuh"

namespace cake::gemm {

// A lane stores chunks of 8 columns: in each of two rows, one of every 32 columns. Chunk i is in
// row i % 2. The result's width is a multiple of 8, and its rows start at multiples of 16 bytes.
template <Dtype kDtype, class Args>
class Fragment {
 public:
  using Chunk = Run<kDtype, 8>;

  CAKE_DEVICE Fragment(const Args& args, u32 row, u32 col)
      : args_(args), row_(row + threadIdx.x % kWarpSize / 4), col_(col) {}

  // To one group of 32 columns: more at once would not fit in the registers.
  CAKE_DEVICE void add_bias(float* accumulators, const u16* bias, int group) const {
    if (!bias) return;
#pragma unroll
    for (int eight = 4 * group; eight < 4 * group + 4; ++eight) {
      const u16* const two = bias + min(col_ + 8 * eight, args_.shape().n - 8) + 2 * quarter();
      const FloatPair pair = Run<kDtype, 2>{{{two[0] | u32(two[1]) << 16}}}.pair(0);
#pragma unroll
      for (int i = 0; i < 4; ++i) accumulators[4 * eight + i] += i % 2 ? pair.high : pair.low;
    }
  }

  // A lane's share of a row's 32 columns as wgmma leaves it: a pair of each eight.
  static CAKE_DEVICE Chunk rounded(const float* accumulators, int chunk) {
    const float* const first = accumulators + chunk / 2 * 16 + chunk % 2 * 2;
    Chunk pairs;
#pragma unroll
    for (int p = 0; p < 4; ++p) pairs.set_pair(p, {first[4 * p], first[4 * p + 1]});
    return pairs;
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

  // Null rows are not stored.
  CAKE_DEVICE void store(Rows rows, int chunk, Chunk values) const {
    ptx::store_if(rows.data && has(chunk), at(rows, chunk), values);
  }

  // The four lanes of row 0 or 1 ask for its lines, of a tile that is `cols` wide.
  CAKE_DEVICE void prefetch(Rows rows, int which, int cols) const {
    const u32 row = row_ + which * 8, col = col_ + quarter() * kBoxCols;
    if (quarter() < cols / kBoxCols && row < args_.shape().m && col < args_.shape().n)
      ptx::prefetch_to_l2(rows.at(row, col));
  }

 private:
  static CAKE_DEVICE u32 quarter() { return threadIdx.x % 4; }

  CAKE_DEVICE bool has(int chunk) const {
    return row_ + chunk % 2 * 8 < args_.shape().m &&
           col_ + 8 * quarter() + chunk / 2 * 32 < args_.shape().n;
  }
  CAKE_DEVICE u16* at(Rows rows, int chunk) const {
    return rows.at(row_ + chunk % 2 * 8, col_ + 8 * quarter()) + chunk / 2 * 32;
  }

  const Args& args_;
  const u32 row_, col_;
};

}  // namespace cake::gemm
