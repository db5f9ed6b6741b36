// How a team of threads reaches its row and the weight.
#pragma once

#include "common/gpu_math.cuh"
#include "common/rows/chunks.cuh"
#include "rms_norm/configured.h"

namespace cake::rms_norm {

constexpr int kHeld = config::chunks_per_thread;
constexpr int kChunkCols = chunk_cols(kFormat, config::adds, kDtype), kPairs = kChunkCols / 2;
using Chunk = Run<kDtype, kChunkCols>;
using WeightChunk = Run<kWeightDtype, kChunkCols>;
using Step = Steps<GpuMath<kDtype>>;

// Forward's results may replace its inputs.
constexpr Access kAccess = config::backward ? Access::kReadOnly : Access::kReadWrite;
constexpr u64 kEvictedCols =
    (u64(config::evict_first_mib) << 20) / sizeof(Element) / (1 + config::backward + config::adds);

template <Fit kFit, bool kNested>
using Row = RowChunks<Team, Args, kDtype, kChunkCols, kFit, kAccess, kNested, kEvictedCols>;

// Makes the compiler widen it again, rather than hold twice the registers across the barrier.
CAKE_DEVICE void forget(Chunk& chunk) {
#pragma unroll
  for (u32& word : chunk.word) asm volatile("" : "+r"(word));
}

template <class Row>
CAKE_DEVICE WeightChunk load_weight(const Args& args, const Row& row, u32 step) {
  if (!kHasWeight) return {};
  return row.template load_vector<kWeightDtype>(args.weight, step);
}

}  // namespace cake::rms_norm
