// How a team of threads, or a cluster, reaches its row and the weight.
#pragma once

#include "common/gpu_math.cuh"
#include "common/rows/chunks.cuh"
#include "common/rows/exchange.cuh"
#include "common/rows/scheduling.cuh"
#include "rms_norm/configured.h"

namespace cake::rms_norm {

constexpr int kHeld = config::chunks_per_thread;
constexpr int kChunkCols = kForm.chunk_cols(), kPairs = kChunkCols / 2;
using Chunk = Run<kDtype, kChunkCols>;
using WeightChunk = Run<kWeightDtype, kChunkCols>;
using Step = Steps<GpuMath<kDtype>>;

// Forward's results may replace its inputs.
constexpr Access kAccess = config::backward ? Access::kReadOnly : Access::kReadWrite;
constexpr u64 kEvictedCols =
    (u64(config::evict_first_mib) << 20) / sizeof(Element) / (1 + config::backward + kHasOther);

template <class Owner, Fit kFit, bool kNested>
using Row = RowChunks<Owner, Args, kDtype, kChunkCols, kFit, kAccess, kNested, kEvictedCols>;

// Among the CTAs, or clusters, that share the rows of a group of columns.
struct Place {
  u32 index, count;
};

template <bool kExists, class Row>
CAKE_DEVICE WeightChunk load_vector(const void* vector, const Row& row, u32 step) {
  if (!kExists) return {};
  return row.template load_vector<kWeightDtype>(vector, step);
}

// Pair i of a chunk with `room` columns, centered. Past the row's end it stays zero.
template <Fit kFit>
CAKE_DEVICE FloatPair deviation(FloatPair x, Center center, int room, int i) {
  if (kFit == Fit::kAligned) return Step::centered(x, room > 0 ? center : Center{});
  const FloatPair centered = Step::centered(x, center);
  if (!kForm.centers()) return centered;
  return {2 * i < room ? centered.low : 0, 2 * i + 1 < room ? centered.high : 0};
}

}  // namespace cake::rms_norm
