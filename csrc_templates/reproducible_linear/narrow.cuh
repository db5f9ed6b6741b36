// A few tokens. A team of lanes has some features, and each lane runs one chain of them. The
// weights stream through a ring in shared memory, a piece for each chain at a time.
#pragma once

#include "reproducible_linear/factors.cuh"

namespace cake::reproducible_linear {

template <Fit kFit>
class Narrow {
 public:
  CAKE_DEVICE explicit Narrow(const Args& args) : args_(args) {}

  CAKE_DEVICE void run() const {
    float total = 0;  // of result `chain_` of this team
    prefetch_tokens(0);
#pragma unroll
    for (u32 deal = 0; deal < kStages - 1; ++deal) start_copies(deal);
#pragma unroll 1
    for (u32 panel = 0; panel < args_.depth; panel += kPanelCols) {
      prefetch_tokens(panel + kPanelCols);
      const u32 end = ceil_div(lesser(panel + kPanelCols, args_.depth), kDealCols);
      Sums sums{};
#pragma unroll 1
      for (u32 deal = panel / kDealCols; deal < end; ++deal) multiply(deal, sums);
      total = add_chains(total, sums);
    }
    const u32 row = first_token() + chain_ / kThreadFeatures,
              feature = feature_ + chain_ % kThreadFeatures;
    if (chain_ < kResults && row < args_.tokens && feature < args_.features) {
      args_.out[u64(row) * args_.features + feature] = result(args_, feature, total);
    }
  }

 private:
  static constexpr int kStages = kTile.stages, kResults = kThreadTokens * kThreadFeatures;
  using Sums = float[kThreadTokens][kThreadFeatures];
  using Deal = Run<kWeightDtype, 8>[kThreadFeatures][2][kChains];  // by half of a piece

  CAKE_DEVICE Deal& stage(u32 deal) const {
    extern __shared__ Words<4> rings[];
    return reinterpret_cast<Deal*>(rings)[team_ * kStages + deal % kStages];
  }

  // Neighbouring lanes copy neighbouring halves of pieces.
  CAKE_DEVICE void start_copies(u32 deal) const {
#pragma unroll
    for (int i = 0; i < 2 * kThreadFeatures; ++i) {
      const auto row = FactorRow<kFit, kWeightDtype>::at(args_.weight, args_.weight_stride,
                                                         feature_ + i / 2, args_.features);
      const u32 col = deal * kDealCols + chain_ * 8, offset = i % 2 * kDealCols / 2;
      auto& to = stage(deal)[i / 2][chain_ % 2][i % 2 * kChains / 2 + chain_ / 2];
      if constexpr (kFit == Fit::kAny) {
        to = row.load(col, offset, args_.depth);
      } else {
        ptx::start_copy(&to, row.values + col + offset, col + offset < args_.depth,
                        ptx::evict_first_if(true));
      }
    }
    ptx::end_group_of_copies();
  }

  CAKE_DEVICE void multiply(u32 deal, Sums& sums) const {
    Run<kDtype, 8> x[2][kThreadTokens];
#pragma unroll
    for (int i = 0; i < 2 * kThreadTokens; ++i) {
      x[i % 2][i / 2] =
          token(i / 2).load(deal * kDealCols + chain_ * kPieceCols, i % 2 * 8, args_.depth);
    }
    ptx::wait_for_copies<kStages - 2>();
    __syncwarp();
    start_copies(deal + kStages - 1);  // into the stage that every lane has now left
#pragma unroll
    for (int i = 0; i < 2 * kThreadFeatures; ++i) {
      const int half = i / kThreadFeatures, f = i % kThreadFeatures;
      const auto weights = stage(deal)[f][half][chain_];
#pragma unroll
      for (int j = 0; j < 8 * kThreadTokens; ++j) {
        const int k = j / kThreadTokens, t = j % kThreadTokens;
        sums[t][f] = fused_multiply_add(element(x[half][t], k), element(weights, k), sums[t][f]);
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
