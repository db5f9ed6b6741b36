// Forward gathers rows. Backward is a sort, and then one launch that writes every row once.
#include "config.h"
#include "embedding/sort.cuh"
#include "embedding/sum.cuh"

namespace cake::embedding {

// Forward copies halves of 16 bits, whatever the dtype.
constexpr Dtype kDtype = config::backward ? dtype_named(config::dtype) : Dtype::kBf16;
constexpr int kThreads = config::threads, kLoads = config::loads;
// The threads that an SM is to hold, which decides each one's registers.
constexpr int kResidentThreads = config::backward ? 768 : 1024;

template <Fit kFit>
CAKE_DEVICE void gather(const Args& args, u32 thread) {
  const Columns<kDtype, kFit> columns(args, thread);
  if (columns.is_past_the_end()) return;
  const u32 first = columns.group * kLoads;
  i64 ids[kLoads];
  typename Columns<kDtype, kFit>::Chunk chunks[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) ids[i] = args.id(min(first + i, args.tokens - 1));
#pragma unroll
  for (int i = 0; i < kLoads; ++i) chunks[i] = columns.load(ids[i], args.is_in_range(ids[i]));
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    if (!args.is_in_range(ids[i])) chunks[i] = columns.nans();
    columns.store(first + i, chunks[i], first + i < args.tokens);
  }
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
  typename Columns<kDtype, kFit>::Chunk filling{};
  if (args.workspace.summary->has_bad_id) filling = columns.nans();
#pragma unroll
  for (int i = 0; i < kFillRows; ++i)
    columns.store(first + i, filling, !is_used[i] && first + i < args.rows);
}

template <Fit kFit>
CAKE_DEVICE void move_rows(const Args& args) {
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

extern "C" __global__ void __launch_bounds__(kSortThreads, 1) embedding_sort(const Args args) {
  if constexpr (config::backward) {
    wait_for_previous_kernel();
    clear_arrivals(args);
    if (args.has_wide_ids) {
      SortCta<i64>(args).sort();
    } else {
      SortCta<int>(args).sort();
    }
  }
}

}  // namespace cake::embedding

template __global__ void cake::declare_block<cake::embedding::kThreads, 0>();
