// The rows of one head of a tensor, as a team of lanes reads and writes them.
#pragma once

#include "common/global_memory.cuh"
#include "config.h"
#include "neighborhood_attention/problem.h"

namespace cake::neighborhood_attention {

constexpr Dtype kDtype = dtype_named(config::dtype);
constexpr int kCols = config::cols_per_thread;

// A lane's columns of a row.
struct Row {
  float col[kCols];

  CAKE_DEVICE float dot(const Row& other) const {
    float sum = col[0] * other.col[0];
#pragma unroll
    for (int i = 1; i < kCols; ++i) sum = fused_multiply_add(col[i], other.col[i], sum);
    return sum;
  }

  CAKE_DEVICE void add(float weight, const Row& other) {
#pragma unroll
    for (int i = 0; i < kCols; ++i) col[i] = fused_multiply_add(weight, other.col[i], col[i]);
  }

  CAKE_DEVICE void scale(float factor) {
#pragma unroll
    for (float& each : col) each *= factor;
  }
};

// The lanes take turns along a row: with a run of columns each, or with one column for Fit::kAny.
// A team loads kInFlight rows before it uses the first.
template <Fit kFit, int kInFlight>
class HeadRows {
 public:
  static constexpr int kRowsInFlight = kInFlight;

  CAKE_DEVICE HeadRows(const Heads& heads, u32 batch, u32 head, u32 cols)
      : stride_(heads.row_stride), cols_(cols) {
#pragma unroll
    for (int run = 0; run < kStarts; ++run) {
      starts_[run] = heads.head(batch, head) + (kFit == Fit::kAny ? 0 : offset(run));
      // Hidden from the compiler, so that an address is one multiply-add.
      asm("" : "+l"(starts_[run]));
    }
    if constexpr (kFit != Fit::kAny) asm("" : "+r"(stride_));
  }

  // A run beyond the row's end repeats its first, so that no load needs a predicate.
  CAKE_DEVICE Row load(u32 position) const {
    Row row;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const auto* const from = reinterpret_cast<const Bits<kDtype>*>(at(position, run));
      if constexpr (kFit == Fit::kAny) {
        row.col[run] =
            widen<kDtype>(ptx::load_if<Access::kReadOnly, sizeof *from>(true, from).word[0]);
      } else {
        const auto values = GlobalMemory<kFit>::template load<kDtype, kRunCols>(from, kRunCols);
#pragma unroll
        for (int i = 0; i < kRunCols; i += 2) {
          const FloatPair pair = values.pair(i / 2);
          row.col[run * kRunCols + i] = pair.low, row.col[run * kRunCols + i + 1] = pair.high;
        }
      }
    }
    return row;
  }

  // With zeros beyond the end, as one side of a dot product needs.
  CAKE_DEVICE Row load_padded(u32 position) const {
    Row row = load(position);
#pragma unroll
    for (int i = 0; i < kCols; ++i) row.col[i] = has(i / kRunCols) ? row.col[i] : 0;
    return row;
  }

  CAKE_DEVICE void store(const Window& window, const Row& row) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      u8* const to = at(window.position, run);
      if constexpr (kFit == Fit::kAny) {
        if (window.exists && has(run))
          *reinterpret_cast<Bits<kDtype>*>(to) = narrow<kDtype>(row.col[run]);
      } else {
        Run<kDtype, kRunCols> values;
#pragma unroll
        for (int i = 0; i < kRunCols; i += 2)
          values.set_pair(i / 2, {row.col[run * kRunCols + i], row.col[run * kRunCols + i + 1]});
        GlobalMemory<kFit>::store(to, values, window.exists && has(run));
      }
    }
  }

  CAKE_DEVICE void prefetch(u32 position) const {
#pragma unroll
    for (int run = 0; run < kStarts; ++run) ptx::prefetch_to_l2(at(position, run));
  }

 private:
  static constexpr int kRunCols = kFit == Fit::kAny ? 1 : run_cols(kDtype, kCols);
  static constexpr int kRuns = kCols / kRunCols, kStarts = kFit == Fit::kAny ? 1 : kRuns;

  static CAKE_DEVICE u32 col(int run) { return (run * blockDim.x + threadIdx.x) * kRunCols; }
  CAKE_DEVICE bool has(int run) const { return col(run) < cols_; }

  CAKE_DEVICE u32 offset(int run) const { return has(run) ? col(run) * bytes_of(kDtype) : 0; }

  CAKE_DEVICE u8* at(u32 position, int run) const {
    return (kFit == Fit::kAny ? starts_[0] + offset(run) : starts_[run % kStarts]) +
           u64(position) * stride_;
  }

  u8* starts_[kStarts];
  If<kFit == Fit::kAny, u64, u32> stride_;
  const u32 cols_;
};

}  // namespace cake::neighborhood_attention
