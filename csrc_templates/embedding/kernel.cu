// Forward gathers rows. Backward is a sort, and then one launch that writes every row once.
#include "config.h"
#include "embedding/sort.cuh"
#include "embedding/sum.cuh"

namespace cake::embedding {

// Forward copies halves of 16 bits, whatever the dtype.
constexpr Dtype kDtype = config::backward ? dtype_named(config::dtype) : Dtype::kBf16;
constexpr int kThreads = config::threads, kLoads = config::loads;
// The threads that an SM is to hold, which decides each one's registers. Forward's registers hold
// little but its loads, since more loads in flight leave fewer waves to wait for their ids.
constexpr int kResidentThreads = config::backward ? 768 : min(65536 / (4 * kLoads + 8), 1024);
constexpr u32 kNans = ~0u;  // in every dtype

// Each kLoads neighbouring lanes are in one group, and read an id each.
template <Fit kFit>
CAKE_DEVICE void gather(const Args& args, u32 thread) {
  const Columns<kDtype, kFit> columns(args, thread);
  const u32 first = columns.group * kLoads, end = min(first + kLoads, args.tokens);
  const i64 id = args.id(min(first + thread % kLoads, end - 1));
  u32 rows[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) rows[i] = __shfl_sync(~0u, u32(id), i, kLoads);
  const bool has_bad_id = __any_sync(~0u, !args.is_in_range(id));
  if (columns.is_past_the_end()) return;

  if (has_bad_id) {  // kept apart, since its checks would delay the loads below
#pragma unroll 1
    for (u32 token = first; token < end; ++token) {
      const i64 row = args.id(token);
      columns.store(token, args.is_in_range(row) ? columns.load(row, true) : columns.splat(kNans));
    }
    return;
  }
  typename Columns<kDtype, kFit>::Chunk chunks[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) chunks[i] = columns.load(rows[i], true);
#pragma unroll
  for (int i = 0; i < kLoads; ++i) columns.store(first + i, chunks[i], i < int(end - first));
}

template <Fit kFit>
CAKE_DEVICE void fill_unused_rows(const Args& args, u32 thread) {
  const Columns<kDtype, kFit> columns(args, thread);
  if (columns.is_past_the_end()) return;
  const u32 first = columns.group * kFillRows;
  bool is_used[kFillRows];
#pragma unroll
  for (int i = 0; i < kFillRows; ++i)
    is_used[i] = args.workspace.is_used[min(first + i, args.rows - 1)];
  const bool has_bad_id = args.workspace.summary->has_bad_id;
  const auto filling = columns.splat(has_bad_id ? kNans : 0);
#pragma unroll
  for (int i = 0; i < kFillRows; ++i)
    columns.store(first + i, filling, (has_bad_id || !is_used[i]) && first + i < args.rows);
}

template <Fit kFit>
CAKE_DEVICE void move_rows(const Args& args) {
  if (config::backward && blockIdx.x >> args.sort_bits == 0 && blockIdx.y == 0)
    prefetch_gradient<kThreads / kWarpSize>(args, args.batches());
  wait_for_previous_kernel();
  const u32 thread = blockIdx.x * kThreads + threadIdx.x;
  if constexpr (!config::backward) {
    gather<kFit>(args, thread);
  } else if (blockIdx.x < args.sum_ctas) {
    SegmentSum<kDtype, kFit, kLoads>(args, thread).run();
  } else {
    fill_unused_rows<kFit>(args, thread - args.sum_ctas * kThreads);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentThreads / kThreads)
    embedding_aligned(const Args args) {
  move_rows<Fit::kAligned>(args);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) embedding_any(const Args args) {
  move_rows<Fit::kAny>(args);
}

CAKE_DEVICE void check_ids(const Args& args) {
  bool has_bad_id = false;
  for (u32 first = threadIdx.x; first < args.tokens; first += 8 * kSortThreads) {
#pragma unroll
    for (u32 i = 0; i < 8; ++i)
      has_bad_id |= !args.is_in_range(args.id(min(first + i * kSortThreads, args.tokens - 1)));
  }
  args.workspace.summary->has_bad_id = __syncthreads_or(has_bad_id);
}

// The last CTA only checks the ids' range, which spares the others that work.
extern "C" __global__ void __launch_bounds__(kSortThreads, 1) embedding_sort(const Args args) {
  if constexpr (config::backward) {
    wait_for_previous_kernel();
    if (blockIdx.x == gridDim.x - 1) return check_ids(args);
    const u64 counters = u64(args.slots()) * args.chunks, threads = kSortThreads;
#pragma unroll 1
    for (u64 i = blockIdx.x * threads + threadIdx.x; i < counters; i += threads << args.sort_bits)
      args.workspace.arrivals[i] = 0;
    SortCta(args).sort();
  }
}

}  // namespace cake::embedding

template __global__ void cake::declare_block<cake::embedding::kThreads, 0>();
