// An aligned row that its threads hold in registers.
#pragma once

#include "common/global_memory.cuh"
#include "common/rows/scheduling.cuh"
#include "softmax/chunk.cuh"
#include "softmax/owner.cuh"

namespace cake::softmax {

class RegisterRow : public Owner<config::part == 3> {
 public:
  // A row beyond the last has no columns.
  explicit CAKE_DEVICE RegisterRow(const Args& args)
      : Owner(args),
        out_(args.out.at<Element, false>(row(), 0)),
        cols_(row() < args.rows ? args.cols : 0),
        visible_(row() < args.rows ? args.visible_cols(row()) : 0) {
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
    if constexpr (config::forgets) {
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
    Chunk out[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) out[step] = held_[step].map(result);
    if (visible_ < cols_) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        out[step] = cut(out[step], visible_ - col(step), masked_result());
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      Memory::store(reinterpret_cast<u8*>(out_ + col(step)), out[step], cols_ - col(step));
  }

 private:
  static constexpr int kSteps = config::chunks_per_thread;
  using Memory = GlobalMemory<Fit::kAligned>;

  CAKE_DEVICE int col(int step) const {
    return (step * threads() + thread()) * kChunkCols;
  }

  Element* const out_;
  const int cols_, visible_;
  Inputs held_[kSteps];
};

}  // namespace cake::softmax
