// A few tokens. A team of lanes has some features, and each lane runs one chain of them, so a
// warp's loads are neighbours. The next batch of weights is loaded while this one is multiplied.
#pragma once

#include "reproducible_linear/factors.cuh"

namespace cake::reproducible_linear {

template <Fit kFit>
class Narrow {
 public:
  CAKE_DEVICE explicit Narrow(const Args& args) : args_(args) {}

  CAKE_DEVICE void run() const {
    float total = 0;  // of result `chain_` of this team
    Weights next = load(0);
    prefetch_tokens(0);
#pragma unroll 1
    for (u32 panel = 0; panel < args_.depth; panel += kPanelCols) {
      prefetch_tokens(panel + kPanelCols);
      Sums sums{};
#pragma unroll 1
      for (u32 first = panel; first < lesser(panel + kPanelCols, args_.depth);
           first += kBatchCols) {
        const Weights weights = next;
        next = load(first + kBatchCols);
        __syncwarp();  // which ptxas does not delay those loads past
        multiply(first, weights, sums);
      }
      total = add_chains(total, sums);
    }
    const u32 row = first_token() + chain_ / kThreadFeatures,
              feature = feature_ + chain_ % kThreadFeatures;
    if (chain_ < kResults && row < args_.tokens && feature < args_.features) {
      args_.out[u64(row) * args_.features + feature] = result(args_, feature, total);
    }
  }

 private:
  static constexpr int kRuns = 2 * config::loads, kResults = kThreadTokens * kThreadFeatures;
  static constexpr u32 kBatchCols = config::loads * kDealCols;
  using Sums = float[kThreadTokens][kThreadFeatures];

  // A lane's share of a batch of columns. Each piece is two runs of 8.
  struct Weights {
    Run<kWeightDtype, 8> of[kRuns][kThreadFeatures];
  };
  static CAKE_DEVICE int offset(int run) { return run / 2 * kDealCols + run % 2 * 8; }

  CAKE_DEVICE Weights load(u32 first) const {
    Weights weights;
#pragma unroll
    for (int i = 0; i < kRuns * kThreadFeatures; ++i) {
      const int run = i / kThreadFeatures, f = i % kThreadFeatures;
      const auto row = FactorRow<kFit, kWeightDtype>::at(args_.weight, args_.weight_stride,
                                                         feature_ + f, args_.features);
      weights.of[run][f] = row.load(first + chain_ * kPieceCols, offset(run), args_.depth,
                                    ptx::evict_first_if(true));
    }
    return weights;
  }

  CAKE_DEVICE void multiply(u32 first, const Weights& weights, Sums& sums) const {
#pragma unroll
    for (int i = 0; i < kRuns * kThreadTokens; ++i) {
      const int run = i / kThreadTokens, t = i % kThreadTokens;
      const auto x = token(t).load(first + chain_ * kPieceCols, offset(run), args_.depth);
#pragma unroll
      for (int j = 0; j < 8 * kThreadFeatures; ++j) {
        const int k = j / kThreadFeatures, f = j % kThreadFeatures;
        sums[t][f] = fused_multiply_add(element(x, k), element(weights.of[run][f], k), sums[t][f]);
      }
    }
  }

  CAKE_DEVICE FactorRow<kFit, kDtype> token(u32 t) const {
    return FactorRow<kFit, kDtype>::at(args_.x, args_.x_stride, first_token() + t, args_.tokens);
  }

  CAKE_DEVICE void prefetch_tokens(u32 panel) const {
    constexpr u32 kLineCols = 128 / bytes_of(kDtype), kLines = kPanelCols / kLineCols;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < kThreadTokens * kLines; i += kBlock.threads) {
      const u32 col = panel + i % kLines * kLineCols;
      if (col < args_.depth) ptx::prefetch_to_l1(token(i / kLines).values + col);
    }
  }

  // The lanes of a team trade places: from a chain of every result to every chain of one.
  CAKE_DEVICE float add_chains(float total, const Sums& sums) const {
    __shared__ float of_teams[kBlock.threads / kChains][kResults][kChains + 1];
    const auto chains = of_teams[team_];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kResults; ++i)
      chains[i][chain_] = sums[i / kThreadFeatures][i % kThreadFeatures];
    __syncwarp();
#pragma unroll
    for (int chain = 0; chain < kChains; ++chain) total += chains[chain_ % kResults][chain];
    return total;
  }

  const Args& args_;
  const u32 team_ = threadIdx.x / kChains, chain_ = threadIdx.x % kChains;
  const u32 feature_ = first_feature() + team_ * kThreadFeatures;
};

}  // namespace cake::reproducible_linear
