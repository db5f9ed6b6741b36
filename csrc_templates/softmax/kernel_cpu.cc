// Softmax and sparsemax on the CPU, with one row a task. The loops are written for the vectorizer.
#include "common/cpu_parallel.h"
#include "softmax/formulas.h"

namespace cake::softmax {
namespace {

class Row {
 public:
  Row(const Args& args, u32 index)
      : values_(args.inputs[0].at<Element, false>(index, 0)),
        grads_(args.inputs[config::backward].at<Element, false>(index, 0)),
        out_(args.out.at<Element, false>(index, 0)),
        visible_(args.visible_cols(index)),
        cols_(args.cols) {}

  // Each block has its own partial results, so that no chain of additions is long.
  template <class Partial, class Add>
  Partial fold(Partial start, Add add) const {
    Partial total = start;
    for (i64 first = 0; first < visible_; first += kBlockCols) {
      const i64 end = min(first + kBlockCols, visible_);
      Partial lanes[kLanes], block = start;
      for (Partial& lane : lanes) lane = start;
      i64 col = first;
      for (; col + kLanes <= end; col += kLanes) {
#pragma omp simd
        for (int i = 0; i < kLanes; ++i) call(add, value(col + i), grad(col + i), lanes[i]);
      }
      for (; col < end; ++col) call(add, value(col), grad(col), block);
      for (const Partial& lane : lanes) block.merge(lane);
      total.merge(block);
    }
    return total;
  }

  static float max(float own) { return own; }
  template <int N>
  static Sums<N> sum(Sums<N> own) {
    return own;
  }
  static bool any(bool condition) { return condition; }

  template <class Result>
  void write(Result result) const {
#pragma omp simd
    for (i64 col = 0; col < visible_; ++col)
      out_[col] = narrow<kDtype>(call(result, value(col), grad(col)));
    for (i64 col = visible_; col < cols_; ++col) out_[col] = narrow<kDtype>(masked_result());
  }

 private:
  static constexpr int kLanes = 32, kBlockCols = 2048;

  float value(i64 col) const { return widen<kDtype>(values_[col]); }
  float grad(i64 col) const { return widen<kDtype>(grads_[col]); }

  const Element *const values_, *const grads_;
  Element* const out_;
  const i64 visible_, cols_;
};

}  // namespace

CAKE_CPU_KERNEL(const Args& args, bool may_use_threads) {
  const bool use_threads = may_use_threads && i64(args.rows) * args.cols >= kLeastParallelElements;
  parallel_for(args.rows, use_threads, [&](i64 index) {
    Row row(args, index);
    compute(args, row);
  });
}

}  // namespace cake::softmax
