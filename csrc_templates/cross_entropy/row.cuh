// How a CTA goes along a row: in aligned runs of 16 bytes, and the few values at either end singly.
#pragma once

#include "common/global_memory.cuh"
#include "common/gpu_math.cuh"
#include "cross_entropy/formulas.h"

namespace cake::cross_entropy {

constexpr int kThreads = config::threads, kLoads = config::loads, kBatch = kThreads * kLoads;
constexpr int kRunCols = kRunBytes / sizeof(Element);
using Values = Run<kDtype, kRunCols>;
// A gradient may replace the logits.
using Memory =
    GlobalMemory<Fit::kAligned, kStage == Stage::kStats ? Access::kReadOnly : Access::kReadWrite>;

using Math = GpuMath<kDtype>;

class Row {
 public:
  CAKE_DEVICE Row(const Args& args, u32 index)
      : from_(row_of(args.logits, args.logits_stride, index)),
        to_(row_of(args.grad, args.grad_stride, index)),
        head_(min<u32>(-u64(from_) % kRunBytes / sizeof(Element), args.cols)),
        runs_((args.cols - head_) / kRunCols),
        ends_(args.cols - runs_ * kRunCols) {}

  // One of `count` slices of its runs, with the row's own columns and no ends.
  CAKE_DEVICE Row slice(u32 index, u32 count) const {
    const u32 most = slice_runs(runs_, count), first = min(index * most, runs_);
    Row slice = *this;
    slice.head_ = first_col(first), slice.runs_ = min(most, runs_ - first), slice.ends_ = 0;
    return slice;
  }

  CAKE_DEVICE u32 runs() const { return runs_; }
  CAKE_DEVICE u32 first_col(u32 run) const { return head_ + run * kRunCols; }
  CAKE_DEVICE const Element* address(u32 run) const { return from_ + first_col(run); }
  CAKE_DEVICE float logit(u32 col) const { return widen<kDtype>(from_[col]); }

  // A logit, and the one that its run pairs it with, on which its tanh's last bits depend.
  CAKE_DEVICE FloatPair pair_from(u32 col) const {
    const bool paired = config::capped && col - head_ < runs_ * kRunCols;
    return {logit(col), logit(paired ? head_ + ((col - head_) ^ 1) : col)};
  }

  // Calls `body(col)` in one thread for each value that is in no run.
  template <class Body>
  CAKE_DEVICE void for_each_end(Body body) const {
    if (threadIdx.x < ends_)
      body(threadIdx.x < head_ ? threadIdx.x : threadIdx.x + runs_ * kRunCols);
  }

  // This thread's runs of those from `first` up to `end`.
  struct Batch {
    u32 first, end;
    Values values[kLoads];

    // Calls `body(run, values)` for each.
    template <class Body>
    CAKE_DEVICE void for_each(Body body) const {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (const u32 run = first + i * kThreads + threadIdx.x; run < end) body(run, values[i]);
      }
    }
  };

  // Threads past the end read the last run again.
  template <class... Policy>
  CAKE_DEVICE Batch load(u32 first, Policy... policy) const {
    Batch batch{first, runs_};
#pragma unroll
    for (int i = 0; i < kLoads && first < runs_; ++i) {
      const Element* const from = address(min(first + i * kThreads + threadIdx.x, runs_ - 1));
      batch.values[i] = Memory::load<kDtype, kRunCols>(from, kRunCols, policy...);
    }
    return batch;
  }

  CAKE_DEVICE void write(u32 col, float value) const { to_[col] = narrow<kDtype>(value); }

  // The gradient's row may be aligned otherwise than the logits'.
  CAKE_DEVICE void write_run(u32 run, Values values) const {
    u8* const to = reinterpret_cast<u8*>(to_ + first_col(run));
    if (u64(to_ + head_) % kRunBytes == 0) {
      Memory::store(to, values, kRunBytes);
    } else {
      SpreadMemory<1>::store(to, values, kRunBytes);
    }
  }

 private:
  const Element* const from_;
  Element* const to_;
  u32 head_, runs_, ends_;
};

// A row's loads wait for its target, so that should not have to come from memory.
CAKE_DEVICE void prefetch_a_later_target(const Args& args, u32 index) {
  if (constexpr u32 kAhead = 2048; threadIdx.x == 0 && index + kAhead < args.rows)
    ptx::prefetch_to_l2(args.target + index + kAhead);
}

}  // namespace cake::cross_entropy
