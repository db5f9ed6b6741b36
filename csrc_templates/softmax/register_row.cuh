// An aligned row that its threads hold in registers.
#pragma once

#include "common/global_memory.cuh"
#include "common/rows/scheduling.cuh"
#include "softmax/owner.cuh"

namespace cake::softmax {

class RegisterRow : public Owner<config::cluster_in_registers> {
 public:
  // A row beyond the last has no columns.
  explicit CAKE_DEVICE RegisterRow(const Args& args)
      : Owner(args), args_(args), visible_(row() < args.rows ? args.visible_cols(row()) : 0) {
    const auto policy = ptx::evict_first_if(row() >= args.first_evicted_row);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < kInputs; ++i) {
        held_[step].chunks[i] = Memory::load_or_zero<kDtype, kChunkCols>(
            args.inputs[i].at<Element, false>(row(), col(step)), visible_ - col(step), policy);
      }
    }
    issue_loads_now(row());
    if constexpr (config::prefetch_in_registers) prefetch_later_row(args);

    if (visible_ >= col(kSteps - 1) + kChunkCols) return;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (Chunk& chunk : held_[step].chunks)
        chunk = cut(chunk, visible_ - col(step), padding(args));
    }
  }

  template <class Partial, class Add>
  CAKE_DEVICE Partial fold(Partial start, Add add) {
    Partial total = held_[0].fold(start, add);
#pragma unroll
    for (int step = 1; step < kSteps; ++step) total.merge(held_[step].fold(start, add));
    if constexpr (kWidensAgain) {
#pragma unroll
      for (Inputs& inputs : held_) {
#pragma unroll
        for (Chunk& chunk : inputs.chunks) forget(chunk);
      }
    }
    return total;
  }

  template <class Result>
  CAKE_DEVICE void write(Result result) const {
    const int cols = row() < args_.rows ? args_.cols : 0;
    Chunk out[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) out[step] = held_[step].map(result);
    if (visible_ < cols) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        out[step] = cut(out[step], visible_ - col(step), masked_result());
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Element* const to = args_.out.at<Element, false>(row(), col(step));
      Memory::store(reinterpret_cast<u8*>(to), out[step], cols - col(step));
    }
  }

 private:
  static constexpr int kSteps = config::chunks_per_thread;
  // Where the values would not fit in registers as floats.
  static constexpr bool kWidensAgain = kSteps * kInputs > 4 || kKind == Kind::kSparse;
  using Memory = GlobalMemory<Fit::kAligned>;

  CAKE_DEVICE int col(int step) const { return (step * threads() + thread()) * kChunkCols; }

  const Args& args_;
  const int visible_;
  Inputs held_[kSteps];
};

}  // namespace cake::softmax
