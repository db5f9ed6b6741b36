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

struct Math : GpuMath<kDtype> {
  // Of x * scale. The 16-bit formula errs by 5e-7, which is far below a logit's rounding.
  // The special-function unit bounds its speed, so the pair shares one reciprocal.
  static CAKE_DEVICE Real tanh(Real x, float scale) {
    if (kDtype == Dtype::kFp32) return (x * scale).map([](float each) { return tanhf(each); });
    const Real d = (x * (scale * 2.88539008f)).map([](float exponent) {
      return 1 + ptx::exp2_approx(ptx::min_keeping_nan(exponent, 40));
    });
    return fused_multiply_add(-2 * ptx::reciprocal_approx(d.low * d.high), {d.high, d.low}, 1.0f);
  }
};

class Row {
 public:
  CAKE_DEVICE Row(const Args& args, u32 index)
      : from_(row_of(args.logits, args.logits_stride, index)),
        to_(row_of(args.grad, args.grad_stride, index)),
        head_(min<u32>(-u64(from_) % kRunBytes / sizeof(Element), args.cols)),
        runs_((args.cols - head_) / kRunCols),
        ends_(args.cols - runs_ * kRunCols) {}

  CAKE_DEVICE u32 runs() const { return runs_; }
  CAKE_DEVICE u32 first_col(u32 run) const { return head_ + run * kRunCols; }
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
      const Element* const from =
          from_ + first_col(min(first + i * kThreads + threadIdx.x, runs_ - 1));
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
  const u32 head_, runs_, ends_;
};

}  // namespace cake::cross_entropy
