// The second pass over a row, which writes its gradient.
#pragma once

#include "cross_entropy/row.cuh"

namespace cake::cross_entropy {

class GradientWriter {
 public:
  CAKE_DEVICE GradientWriter(const Row& row, Gradient<Math> gradient, u32 target)
      : row_(row), gradient_(gradient), target_(target) {}

  CAKE_DEVICE void operator()(u32 run, Values values) const {
    const u32 col = row_.first_col(run);
    row_.write_run(run, target_ - col < kRunCols ? of<true>(values, col) : of<false>(values, col));
  }

  CAKE_DEVICE void write_ends() const {
    row_.for_each_end([&](u32 col) {
      row_.write(col, gradient_(row_.pair_from(col), gradient_.offset(col, col == target_)).low);
    });
  }

 private:
  template <bool kHasTarget>
  CAKE_DEVICE Values of(Values values, u32 col) const {
    const u32 place = target_ - col;
#pragma unroll
    for (int i = 0; i < kRunCols / 2; ++i) {
      const FloatPair offsets{gradient_.offset(col + 2 * i, kHasTarget && place == 2 * i),
                              gradient_.offset(col + 2 * i + 1, kHasTarget && place == 2 * i + 1)};
      values.set_pair(i, gradient_(values.pair(i), offsets));
    }
    return values;
  }

  const Row& row_;
  const Gradient<Math> gradient_;
  const u32 target_;
};

CAKE_DEVICE void write_zeros(const Row& row, u32 first, u32 end) {
  if (first == 0) row.for_each_end([&](u32 col) { row.write(col, 0); });
  for (u32 run = first + threadIdx.x; run < end; run += kThreads) row.write_run(run, {});
}

}  // namespace cake::cross_entropy
