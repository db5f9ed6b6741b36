// A row of logits, and the row that its gradient goes to.
#pragma once

#include "common/gpu_math.cuh"
#include "common/rows/runs.cuh"
#include "cross_entropy/formulas.h"

namespace cake::cross_entropy {

constexpr int kThreads = config::threads, kLoads = config::loads, kBatch = kThreads * kLoads;
constexpr int kRunCols = kRunBytes / sizeof(Element);
using Values = Run<kDtype, kRunCols>;
// A gradient may replace the logits.
using Loads =
    GlobalMemory<Fit::kAligned, kStage == Stage::kStats ? Access::kReadOnly : Access::kReadWrite>;

using Math = GpuMath<kDtype>;

class Row : public RowRuns<kDtype, kThreads, kLoads> {
 public:
  CAKE_DEVICE Row(const Args& args, u32 index)
      : RowRuns(row_of(args.logits, args.logits_stride, index),
                row_of(args.grad, args.grad_stride, index), args.cols) {}

  // One of `count` slices of its runs, with the row's own columns and no ends.
  CAKE_DEVICE Row slice(u32 index, u32 count) const {
    const u32 most = slice_runs(runs_, count), first = min(index * most, runs_);
    Row slice = *this;
    slice.head_ = first_col(first), slice.runs_ = min(most, runs_ - first), slice.ends_ = 0;
    return slice;
  }

  CAKE_DEVICE const Element* address(u32 run) const { return from_ + first_col(run); }

  // A logit, and the one that its run pairs it with, on which its tanh's last bits depend.
  CAKE_DEVICE FloatPair pair_from(u32 col) const {
    const bool paired = config::capped && col - head_ < runs_ * kRunCols;
    return {value(col), value(paired ? head_ + ((col - head_) ^ 1) : col)};
  }

  // Takes a cache policy, and has no predicate: threads past the end read the last run again.
  template <class... Policy>
  CAKE_DEVICE Batch load(u32 first, Policy... policy) const {
    Batch batch{first, runs_};
#pragma unroll
    for (int i = 0; i < kLoads && first < runs_; ++i) {
      const Element* const from = address(min(first + i * kThreads + threadIdx.x, runs_ - 1));
      batch.values[i] = Loads::load<kDtype, kRunCols>(from, kRunCols, policy...);
    }
    return batch;
  }
};

// A row's loads wait for its target, so that should not have to come from memory.
CAKE_DEVICE void prefetch_a_later_target(const Args& args, u32 index) {
  if (constexpr u32 kAhead = 2048; threadIdx.x == 0 && index + kAhead < args.rows)
    ptx::prefetch_to_l2(args.target + index + kAhead);
}

}  // namespace cake::cross_entropy
