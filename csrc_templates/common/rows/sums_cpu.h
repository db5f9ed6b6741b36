// Sums along a row and across rows on the CPU, each in an order that threads do not change.
#pragma once

#include "common/cpu_math.h"
#include "common/cpu_parallel.h"
#include "common/rows/normalize.h"
#include "common/rows/partial_sums.h"

namespace cake {

// Of left(col) * right(col), in the order that normalize.h gives.
template <class Left, class Right>
CAKE_INLINE float sum_products(u32 cols, Left left, Right right) {
  float running[kWarpSize]{};
  for (i64 first = 0; first < cols; first += kSumGroupCols) {
    const int count = min<i64>(kSumGroupCols, cols - first), pairs = ceil_div(count, 2);
    float a[kSumGroupCols + 1], b[kSumGroupCols + 1], terms[kSumGroupCols / 2];
    for (int i = 0; i < count; ++i) a[i] = left(first + i), b[i] = right(first + i);
    a[count] = b[count] = 0;
    for (int i = 0; i < pairs; ++i)
      terms[i] = fused_multiply_add(a[2 * i + 1], b[2 * i + 1], a[2 * i] * b[2 * i]);
    running[first / kSumGroupCols % kWarpSize] += sum_pairwise(terms, pairs);
  }
  return sum_pairwise(running, kWarpSize);
}

template <Dtype kDtype>
void add_partial_sums(const PartialSums& sums, bool use_threads) {
  constexpr u32 kTaskCols = 256;
  const i64 tasks = ceil_div(sums.cols, kTaskCols);
  parallel_for(sums.vectors * tasks, use_threads, [&](i64 task) {
    const auto [parts, count, total] = sums.vector[task / tasks];
    const u32 first = task % tasks * kTaskCols;
    const int cols = min(kTaskCols, sums.cols - first);
    float running[kTaskCols]{};
    for (i64 part = 0; part < count; ++part) {
      for (int i = 0; i < cols; ++i) running[i] += parts[part * sums.pitch + first + i];
    }
    auto* const to = static_cast<Bits<kDtype>*>(total) + first;
    for (int i = 0; i < cols; ++i) to[i] = narrow<kDtype>(running[i]);
  });
}

}  // namespace cake
