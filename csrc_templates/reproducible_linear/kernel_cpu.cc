// The same order on the CPU. A task makes a block of results, a chain at a time, and the vectorizer
// works across features.
#include <stddef.h>

#include "common/cpu_math.h"
#include "common/cpu_parallel.h"
#include "config.h"
#include "reproducible_linear/problem.h"

namespace cake::reproducible_linear {
namespace {

constexpr Dtype kDtype = dtype_named(config::dtype),
                kWeightDtype = dtype_named(config::weight_dtype);
constexpr u32 kTokens = 128, kFeatures = 16;
constexpr u32 kTokensAtOnce = 4, kChainCols = kPanelCols / kChains;
constexpr i64 kProductsWorthThreads = 1 << 17;

// The columns of one chain.
struct Chain {
  u32 first, end;

  // Widens them from one row, and returns how many there are.
  template <Dtype kType>
  CAKE_INLINE u32 gather(const void* rows, i64 offset, float* __restrict to) const {
    const Bits<kType>* const row = static_cast<const Bits<kType>*>(rows) + offset;
    u32 count = 0, piece = first;
    for (; piece + kPieceCols <= end; piece += kDealCols, count += kPieceCols) {
#pragma omp simd
      for (size_t i = 0; i < kPieceCols; ++i) to[count + i] = widen<kType>(row[piece + i]);
    }
    for (; piece < end; ++piece) to[count++] = widen<kType>(row[piece]);
    return count;
  }
};

using Line = float[kFeatures];

void add_chain(const float (*x)[kChainCols], const Line* weights, u32 count, Line* totals) {
  Line sums[kTokensAtOnce]{};
  for (u32 k = 0; k < count; ++k) {
#pragma GCC unroll 4
    for (u32 t = 0; t < kTokensAtOnce; ++t) {
#pragma omp simd
      for (u32 f = 0; f < kFeatures; ++f)
        sums[t][f] = fused_multiply_add(x[t][k], weights[k][f], sums[t][f]);
    }
  }
  for (u32 t = 0; t < kTokensAtOnce; ++t) {
    for (u32 f = 0; f < kFeatures; ++f) totals[t][f] += sums[t][f];
  }
}

float bias_of(const Args& args, u32 feature) {
  if (args.bias_dtype == Dtype::kFp32) return static_cast<const float*>(args.bias)[feature];
  const u16 bits = static_cast<const u16*>(args.bias)[feature];
  return args.bias_dtype == Dtype::kBf16 ? widen<Dtype::kBf16>(bits) : widen<Dtype::kFp16>(bits);
}

void run_block(const Args& args, u32 top, u32 left) {
  const u32 tokens = min(kTokens, args.tokens - top),
            features = min(kFeatures, args.features - left);
  alignas(64) Line totals[kTokens]{}, weights[kChainCols]{};
  alignas(64) float row[kChainCols], x[kTokensAtOnce][kChainCols]{};
  for (u32 panel = 0; panel < args.depth; panel += kPanelCols) {
    const u32 end = min(panel + kPanelCols, args.depth);
    for (Chain chain{panel, end}; chain.first < min(panel + kDealCols, end);
         chain.first += kPieceCols) {
      u32 count = 0;
      for (u32 f = 0; f < features; ++f) {
        count = chain.gather<kWeightDtype>(args.weight, (left + f) * args.weight_stride, row);
        for (u32 k = 0; k < count; ++k) weights[k][f] = row[k];
      }
      for (u32 first = 0; first < tokens; first += kTokensAtOnce) {
        for (u32 t = 0; t < min(kTokensAtOnce, tokens - first); ++t) {
          chain.gather<kDtype>(args.x, (top + first + t) * args.x_stride, x[t]);
        }
        add_chain(x, weights, count, totals + first);
      }
    }
  }
  for (u32 t = 0; t < tokens; ++t) {
    float* const out = args.out + (u64(top + t) * args.features + left);
    for (u32 f = 0; f < features; ++f) {
      out[f] = with_one_nan(args.bias ? totals[t][f] + bias_of(args, left + f) : totals[t][f]);
    }
  }
}

}  // namespace

CAKE_CPU_KERNEL(const Args& args, bool may_use_threads) {
  const i64 across = ceil_div(args.features, kFeatures), down = ceil_div(args.tokens, kTokens);
  const bool is_large = double(args.tokens) * args.features * args.depth >= kProductsWorthThreads;
  parallel_for(down * across, may_use_threads && is_large,
               [&](i64 i) { run_block(args, i / across * kTokens, i % across * kFeatures); });
}

}  // namespace cake::reproducible_linear
