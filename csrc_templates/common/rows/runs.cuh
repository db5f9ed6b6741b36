// How a CTA streams a row of any alignment: in aligned runs of 16 bytes, and the few values at
// either end singly.
#pragma once

#include "common/global_memory.cuh"

namespace cake {

// Each of kThreads threads loads kLoads runs at once, which is a batch. What is written goes to a
// row of the same width, which may be the same row.
template <Dtype kDtype, int kThreads, int kLoads>
class RowRuns {
 public:
  using Element = Bits<kDtype>;
  static constexpr int kRunBytes = 16, kRunCols = kRunBytes / sizeof(Element);
  static constexpr int kBatchRuns = kThreads * kLoads;
  using Values = Run<kDtype, kRunCols>;

  CAKE_DEVICE RowRuns(const Element* from, Element* to, u32 cols)
      : from_(from),
        to_(to),
        head_(min<u32>(-u64(from) % kRunBytes / sizeof(Element), cols)),
        runs_((cols - head_) / kRunCols),
        ends_(cols - runs_ * kRunCols) {}

  CAKE_DEVICE u32 runs() const { return runs_; }
  CAKE_DEVICE u32 first_col(u32 run) const { return head_ + run * kRunCols; }
  CAKE_DEVICE float value(u32 col) const { return widen<kDtype>(from_[col]); }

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

    CAKE_DEVICE u32 run(int i) const { return first + i * kThreads + threadIdx.x; }

    // Calls `body(run, values)` for each.
    template <class Body>
    CAKE_DEVICE void for_each(Body body) const {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (const u32 index = run(i); index < end) body(index, values[i]);
      }
    }
  };

  // Runs past the end are zero.
  CAKE_DEVICE Batch load(u32 first) const {
    Batch batch{first, runs_};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const u32 run = batch.run(i);
      batch.values[i] =
          Memory::template load_or_zero<kDtype, kRunCols>(from_ + first_col(run), runs_ - run);
    }
    return batch;
  }

  CAKE_DEVICE void write(u32 col, float value) const { to_[col] = narrow<kDtype>(value); }

  // The row that is written may be aligned otherwise than the one that is read.
  CAKE_DEVICE void write_run(u32 run, Values values) const {
    u8* const to = reinterpret_cast<u8*>(to_ + first_col(run));
    if (u64(to_ + head_) % kRunBytes == 0) {
      Memory::store(to, values, kRunBytes);
    } else {
      SpreadMemory<1>::store(to, values, kRunBytes);
    }
  }

 protected:
  using Memory = GlobalMemory<Fit::kAligned, Access::kReadWrite>;

  const Element* const from_;
  Element* const to_;
  u32 head_, runs_, ends_;
};

}  // namespace cake
