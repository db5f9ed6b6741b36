// An aligned row that its threads hold in registers.
#pragma once

#include "common/held_rows/owner.cuh"
#include "common/rows/scheduling.cuh"

namespace cake::held {

// A thread has kSteps chunks of each input. With kWidensAgain, no pass keeps floats for the next.
template <class Spec, int kSteps, bool kMayCluster, bool kPrefetches, bool kWidensAgain>
class RegisterRow : public Owner<Spec, kMayCluster> {
  using Base = Owner<Spec, kMayCluster>;
  using Base::args_, Base::at, Base::kChunkCols, Base::row;
  using typename Base::Out;

 public:
  explicit CAKE_DEVICE RegisterRow(const typename Spec::Args& args)
      : Base(args), visible_(this->visible_cols()) {
    const auto policy = this->load_policy();
    for_each_chunk([&](int col, int i, auto& chunk) {
      chunk.load(at(args.inputs[i], col, chunk), visible_ - col, policy);
    });
    issue_loads_now(row());
    if constexpr (kPrefetches) this->prefetch_later_row();

    if (visible_ >= col(kSteps - 1) + kChunkCols) return;
    for_each_chunk(
        [&](int col, int, auto& chunk) { chunk.cut(visible_ - col, Spec::padding(args)); });
  }

  template <class Partial, class Add>
  CAKE_DEVICE Partial fold(Partial start, Add add) {
    Partial total = held_[0].fold(start, add, col(0), visible_);
#pragma unroll
    for (int step = 1; step < kSteps; ++step)
      total.merge(held_[step].fold(start, add, col(step), visible_));
    if constexpr (kWidensAgain) for_each_chunk([](int, int, auto& chunk) { forget(chunk); });
    return total;
  }

  template <class Body>
  CAKE_DEVICE void for_each_block(Body body) {
    Inputs<Spec> top = held_[0];
#pragma unroll
    for (int step = 1; step < kSteps; ++step) top.keep_larger(held_[step]);
    body(top.maxima(), [&](auto start, auto add) { return fold(start, add); });
  }

  template <class Result>
  CAKE_DEVICE void write(Result result) const {
    const int cols = row() < args_.rows ? args_.cols : 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Out out = held_[step].map(result);
      if (visible_ < cols) out.cut(visible_ - col(step), Spec::masked_result());
      out.store(at(args_.out, col(step), out), cols - col(step));
    }
  }

 private:
  CAKE_DEVICE int col(int step) const {
    return (step * this->threads() + this->thread()) * kChunkCols;
  }

  // Calls `body(col, input, chunk)`.
  template <class Body>
  CAKE_DEVICE void for_each_chunk(Body body) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      held_[step].for_each([&](int i, auto& chunk) { body(col(step), i, chunk); });
  }

  const int visible_;
  Inputs<Spec> held_[kSteps];
};

}  // namespace cake::held
