// A row on the CPU, which one thread takes whole. The loops are written for the vectorizer.
#pragma once

#include "common/cpu_math.h"
#include "common/cpu_parallel.h"
#include "common/held_rows/row.h"

namespace cake::held {

template <class Spec>
class CpuRow {
 public:
  using Args = typename Spec::Args;

  // Calls `compute(row)` for every row.
  template <class Compute>
  static void for_each(const Args& args, bool may_use_threads, Compute compute) {
    const bool is_large = i64(args.rows) * args.cols >= kLeastParallelElements;
    parallel_for(args.rows, may_use_threads && is_large, [&](i64 index) {
      CpuRow row(args, index);
      compute(row);
    });
  }

  u32 index() const { return index_; }
  static bool is_leader() { return true; }

  // Each block has its own partial results, so that no chain of additions is long.
  template <class Partial, class Add>
  Partial fold(Partial start, Add add) const {
    Partial total = start;
    for (i64 col = 0; col < visible_; col += kBlockCols) total.merge(fold_block(col, start, add));
    return total;
  }

  template <class Body>
  void for_each_block(Body body) const {
    for (i64 col = 0; col < visible_; col += kBlockCols)
      body(maxima(col), [&](auto start, auto add) { return fold_block(col, start, add); });
  }

  template <class T, class Across>
  static T reduce(T own, T, Across) {
    return own;
  }
  template <int N>
  static Sums<N> sum(Sums<N> own) {
    return own;
  }
  static bool any(bool condition) { return condition; }

  template <class Result>
  void write(Result result) const {
#pragma omp simd
    for (i64 col = 0; col < visible_; ++col)
      out_[col] = narrow<Spec::kDtype>(call<Spec>(result, first(col), second(col)));
    for (i64 col = visible_; col < cols_; ++col)
      out_[col] = narrow<Spec::kDtype>(Spec::masked_result());
  }

 private:
  static constexpr int kLanes = 32, kBlockCols = 2048;
  using First = Bits<Spec::kDtype>;
  using Second = Bits<Spec::kSecondDtype>;

  CpuRow(const Args& args, u32 index)
      : first_(args.inputs[0].template at<First, false>(index, 0)),
        second_(args.inputs[Spec::kInputs - 1].template at<Second, false>(index, 0)),
        out_(args.out.template at<First, false>(index, 0)),
        visible_(args.visible_cols(index)),
        cols_(args.cols),
        index_(index) {}

  // These two take the block that starts at `col`.
  Maxima maxima(i64 col) const {
    const i64 end = min(col + kBlockCols, visible_);
    float a = -__builtin_inff(), b = a;
#pragma omp simd reduction(max : a, b)
    for (i64 i = col; i < end; ++i) a = max(a, first(i)), b = max(b, second(i));
    return {a, b};
  }

  template <class Partial, class Add>
  Partial fold_block(i64 col, Partial start, Add add) const {
    const i64 end = min(col + kBlockCols, visible_);
    Partial lanes[kLanes], total = start;
    for (Partial& lane : lanes) lane = start;
    for (; col + kLanes <= end; col += kLanes) {
#pragma omp simd
      for (int i = 0; i < kLanes; ++i) call<Spec>(add, first(col + i), second(col + i), lanes[i]);
    }
    for (; col < end; ++col) call<Spec>(add, first(col), second(col), total);
    for (const Partial& lane : lanes) total.merge(lane);
    return total;
  }

  float first(i64 col) const { return widen<Spec::kDtype>(first_[col]); }
  float second(i64 col) const { return widen<Spec::kSecondDtype>(second_[col]); }

  const First* const first_;
  const Second* const second_;
  First* const out_;
  const i64 visible_, cols_;
  const u32 index_;
};

}  // namespace cake::held
