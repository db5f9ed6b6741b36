// What both CUDA kernels do at either end: read the factors, and write a total.
#pragma once

#include "common/global_memory.cuh"
#include "config.h"
#include "reproducible_linear/problem.h"

namespace cake::reproducible_linear {

constexpr Dtype kDtype = dtype_named(config::dtype),
                kWeightDtype = dtype_named(config::weight_dtype);
constexpr Tile kTile{config::narrow,        config::tile_tokens,     config::tile_features,
                     config::thread_tokens, config::thread_features, config::slices,
                     config::loads};
constexpr BlockShape kBlock = kTile.block();
constexpr int kThreadTokens = kTile.thread_tokens, kThreadFeatures = kTile.thread_features;
constexpr int kCtaTokens = kTile.cta_tokens(), kCtaFeatures = kTile.cta_features();

CAKE_DEVICE u32 first_token() { return Grid::tile_row(Fit::kAny, 1) * kCtaTokens; }
CAKE_DEVICE u32 first_feature() { return Grid::tile_col(1) * kCtaFeatures; }

// One row of x or of the weight. A row past the last is the last again, and columns past it are
// zero.
template <Fit kFit, Dtype kType>
struct FactorRow {
  const Bits<kType>* values;

  static CAKE_DEVICE FactorRow at(const void* rows, i64 stride, u32 row, u32 count) {
    return {static_cast<const Bits<kType>*>(rows) + min(row, count - 1) * stride};
  }

  // Eight columns from `col + offset` on. A constant offset goes into the instruction.
  template <class... Policy>
  CAKE_DEVICE Run<kType, 8> load(u32 col, int offset, u32 depth, Policy... policy) const {
    return GlobalMemory<kFit>::template load_or_zero<kType, 8>(
        values + col + offset, int(depth - col) - offset, policy...);
  }
};

template <Dtype kType>
CAKE_DEVICE float element(const Run<kType, 8>& run, int i) {
  return i % 2 ? run.pair(i / 2).high : run.pair(i / 2).low;
}

CAKE_DEVICE float result(const Args& args, u32 feature, float total) {
  if (!args.bias) return with_one_nan(total);
  if (args.bias_dtype == Dtype::kFp32)
    return with_one_nan(total + static_cast<const float*>(args.bias)[feature]);
  const u16 bits = static_cast<const u16*>(args.bias)[feature];
  return with_one_nan(total +
                      (args.bias_dtype == Dtype::kBf16 ? ptx::low(bits) : ptx::widen_f16(bits)));
}

}  // namespace cake::reproducible_linear
