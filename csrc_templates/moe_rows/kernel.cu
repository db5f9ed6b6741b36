// Sorts the slots, and moves rows between the tokens' order and the experts'.
#include "common/global_memory.cuh"
#include "config.h"
#include "moe_rows/sort.cuh"

namespace cake::moe_rows {

constexpr Stage kStage = stage_named(config::stage);
constexpr Dtype kDtype = dtype_named(config::dtype);
constexpr int kThreads = kStage == Stage::kSort         ? 1024
                         : kStage == Stage::kSumExperts ? kSumChunks * kSumTeams
                                                        : config::threads;
using Element = Bits<kDtype>;
using Chunk = Run<kDtype, kChunkCols>;
using Memory = GlobalMemory<Fit::kAligned>;

// The same 8 columns of every row.
struct Columns {
  const Args& args;
  u32 col;

  CAKE_DEVICE Chunk load(u32 row, bool live = true) const {
    const Element* const from = static_cast<const Element*>(args.from) + u64(row) * args.cols + col;
    return Memory::load_or_zero<kDtype, kChunkCols>(from, live && col < args.cols);
  }
  CAKE_DEVICE void store(u32 row, Chunk chunk) const {
    Element* const to = static_cast<Element*>(args.to) + u64(row) * args.cols + col;
    Memory::store(reinterpret_cast<u8*>(to), chunk, col < args.cols);
  }
};

struct Sums {
  Run<Dtype::kFp32, kChunkCols> of{};

  template <class AnyChunk>
  CAKE_DEVICE void add(const AnyChunk& chunk, float weight) {
#pragma unroll
    for (int i = 0; i < kChunkCols / 2; ++i)
      of.set_pair(i, fused_multiply_add(chunk.pair(i), weight, of.pair(i)));
  }
  CAKE_DEVICE Chunk rounded() const {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kChunkCols / 2; ++i) chunk.set_pair(i, of.pair(i));
    return chunk;
  }
};

// A CTA reads a token once, and writes it to each of its rows.
CAKE_DEVICE void gather(const Args& args, Columns columns) {
  const Chunk chunk = columns.load(blockIdx.x);
  for (u32 k = 0; k < args.top_k; ++k)
    columns.store(min<u32>(args.rows[blockIdx.x * args.top_k + k], args.count - 1), chunk);
}

CAKE_DEVICE void combine(const Args& args, Columns columns) {
  constexpr int kAtOnce = 8;
  const u32 live_rows = args.end_of(args.experts - 1), end = (blockIdx.x + 1) * args.top_k;
  Sums sums;
  for (u32 first = blockIdx.x * args.top_k; first < end; first += kAtOnce) {
    u32 rows[kAtOnce];
    float weights[kAtOnce];
    Chunk chunks[kAtOnce];
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      rows[k] = first + k < end ? args.rows[first + k] : args.count;
      weights[k] = first + k < end && args.weights ? args.weights[first + k] : 1;
    }
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) chunks[k] = columns.load(rows[k], rows[k] < live_rows);
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) sums.add(chunks[k], rows[k] < live_rows ? weights[k] : 0);
  }
  columns.store(blockIdx.x, sums.rounded());
}

// With weights, a row is its token's, times its slot's weight.
CAKE_DEVICE void sum_experts(const Args& args, Columns columns) {
  __shared__ Run<Dtype::kFp32, kChunkCols> per_team[kSumTeams][kSumChunks];
  const u32 end = args.end_of(blockIdx.x);
  Sums sums;
#pragma unroll 4
  for (u32 row = args.start_of(blockIdx.x) + threadIdx.y; row < end; row += kSumTeams) {
    const u32 slot = args.slot_of(row);
    sums.add(columns.load(args.weights ? args.per_token.divide(slot) : row),
             args.weights ? args.weights[slot] : 1);
  }
  per_team[threadIdx.y][threadIdx.x] = sums.of;
  __syncthreads();
  if (threadIdx.y > 0) return;
#pragma unroll 4
  for (int team = 1; team < kSumTeams; ++team) sums.add(per_team[team][threadIdx.x], 1);
  columns.store(blockIdx.x, sums.rounded());
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) moe_rows_count(const Args args) {
  if constexpr (kStage == Stage::kSort) {
    wait_for_previous_kernel();
    SortCta(args).count();
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) moe_rows_kernel(const Args args) {
  wait_for_previous_kernel();
  const Columns columns{args, (blockIdx.y * blockDim.x + threadIdx.x) * kChunkCols};
  if constexpr (kStage == Stage::kSort) SortCta(args).sort();
  if constexpr (kStage == Stage::kGather) gather(args, columns);
  if constexpr (kStage == Stage::kCombine) combine(args, columns);
  if constexpr (kStage == Stage::kSumExperts) sum_experts(args, columns);
}

}  // namespace cake::moe_rows

template __global__ void cake::declare_block<cake::moe_rows::kThreads, 0>();
