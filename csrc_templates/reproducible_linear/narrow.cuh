// A few tokens. A team of lanes has some features, and each lane runs one chain of them, straight
// from the weights in memory. The tokens pass through shared memory, widened once for all teams.
// The next batch of columns is loaded while this one is multiplied.
#pragma once

#include "reproducible_linear/factors.cuh"

namespace cake::reproducible_linear {

// A lane's share of a batch is `loads` pieces, and each piece is two runs of 8 columns.
constexpr int kBatchRuns = 2 * config::loads;
constexpr u32 kBatchCols = config::loads * kDealCols;

CAKE_DEVICE int run_offset(int run) { return run / 2 * kDealCols + run % 2 * 8; }

// A batch of the CTA's tokens. Batches alternate between two buffers, so one barrier each is
// enough.
template <Fit kFit>
class StagedTokens {
 public:
  CAKE_DEVICE void load(const Args& args, u32 first) {
    for_each_own([&](int i, u32 token, u32 run, u32 chain) {
      const auto row =
          FactorRow<kFit, kDtype>::at(args.x, args.x_stride, first_token() + token, args.tokens);
      loaded_[i] = row.load(first + chain * kPieceCols + run_offset(run), 0, args.depth);
    });
  }

  CAKE_DEVICE void put(u32 first) const {
    for_each_own([&](int i, u32 token, u32 run, u32 chain) {
      Four halves[2];
#pragma unroll
      for (int p = 0; p < 4; ++p) halves[p / 2].set_pair(p % 2, loaded_[i].pair(p));
      at(first, token, 2 * run, chain) = halves[0];
      at(first, token, 2 * run + 1, chain) = halves[1];
    });
  }

  static CAKE_DEVICE Run<Dtype::kFp32, 8> take(u32 first, u32 token, u32 run, u32 chain) {
    const Four low = at(first, token, 2 * run, chain), high = at(first, token, 2 * run + 1, chain);
    return join(low, high);
  }

 private:
  using Four = Run<Dtype::kFp32, 4>;
  static constexpr int kRuns = kThreadTokens * kBatchRuns * kChains;
  static constexpr int kOwn = ceil_div(kRuns, kBlock.threads);

  template <class Body>
  static CAKE_DEVICE void for_each_own(Body body) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const u32 n = i * kBlock.threads + threadIdx.x;
      if (kRuns >= kBlock.threads || n < kRuns)
        body(i, n / kChains / kBatchRuns, n / kChains % kBatchRuns, n % kChains);
    }
  }

  static CAKE_DEVICE Four& at(u32 first, u32 token, u32 four, u32 chain) {
    extern __shared__ Words<4> staged[];
    using Buffer = Four[kThreadTokens][2 * kBatchRuns][kChains];
    return reinterpret_cast<Buffer*>(staged)[first / kBatchCols % 2][token][four][chain];
  }

  Run<kDtype, 8> loaded_[kOwn];
};

template <Fit kFit>
class Narrow {
 public:
  CAKE_DEVICE explicit Narrow(const Args& args) : args_(args) {}

  CAKE_DEVICE void run() const {
    float totals[kRounds]{};
    StagedTokens<kFit> tokens;
    Weights next = load(0);
    tokens.load(args_, 0);
#pragma unroll 1
    for (u32 panel = 0; panel < args_.depth; panel += kPanelCols) {
      Sums sums{};
#pragma unroll 1
      for (u32 first = panel; first < min(panel + kPanelCols, args_.depth); first += kBatchCols) {
        const Weights weights = next;
        tokens.put(first);
        tokens.load(args_, first + kBatchCols);
        next = load(first + kBatchCols);
        __syncthreads();
        multiply(first, weights, sums);
      }
#pragma unroll
      for (int round = 0; round < kRounds; ++round)
        add_chains(sums + round * kAtOnce, totals[round]);
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) store(round * kAtOnce + chain_, totals[round]);
  }

 private:
  // In each round, a lane makes the total of one result.
  static constexpr int kResults = kThreadTokens * kThreadFeatures;
  static constexpr int kAtOnce = min<int>(kResults, kChains), kRounds = kResults / kAtOnce;
  using Sums = float[kResults];

  struct Weights {
    Run<kWeightDtype, 8> of[kBatchRuns][kThreadFeatures];
  };

  CAKE_DEVICE Weights load(u32 first) const {
    Weights weights;
#pragma unroll
    for (int i = 0; i < kBatchRuns * kThreadFeatures; ++i) {
      const int run = i / kThreadFeatures, f = i % kThreadFeatures;
      const auto row = FactorRow<kFit, kWeightDtype>::at(args_.weight, args_.weight_stride,
                                                         feature_ + f, args_.features);
      weights.of[run][f] = row.load(first + chain_ * kPieceCols, run_offset(run), args_.depth,
                                    ptx::evict_first_if(true));
    }
    return weights;
  }

  CAKE_DEVICE void multiply(u32 first, const Weights& weights, Sums& sums) const {
#pragma unroll
    for (int i = 0; i < kBatchRuns * kThreadTokens; ++i) {
      const int run = i / kThreadTokens, t = i % kThreadTokens;
      const auto x = StagedTokens<kFit>::take(first, t, run, chain_);
#pragma unroll
      for (int j = 0; j < 8 * kThreadFeatures; ++j) {
        const int k = j / kThreadFeatures, f = j % kThreadFeatures;
        float& sum = sums[t * kThreadFeatures + f];
        sum = fused_multiply_add(element(x, k), element(weights.of[run][f], k), sum);
      }
    }
  }

  // The lanes of a team trade places: from a chain of every result to every chain of one.
  CAKE_DEVICE void add_chains(const float* sums, float& total) const {
    __shared__ float per_team[kBlock.threads / kChains][kAtOnce][kChains + 1];
    const auto chains = per_team[team_];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) chains[i][chain_] = sums[i];
    __syncwarp();
#pragma unroll
    for (int chain = 0; chain < kChains; ++chain) total += chains[chain_ % kAtOnce][chain];
  }

  CAKE_DEVICE void store(u32 which, float total) const {
    const u32 row = first_token() + which / kThreadFeatures;
    const u32 feature = feature_ + which % kThreadFeatures;
    if (which < kResults && row < args_.tokens && feature < args_.features) {
      args_.out[u64(row) * args_.features + feature] = result(args_, feature, total);
    }
  }

  const Args& args_;
  // A warp's two teams take its lanes in turn, since neighbours share a read of shared memory.
  const u32 team_ = threadIdx.x / kWarpSize * 2 + threadIdx.x % 2;
  const u32 chain_ = threadIdx.x % kWarpSize / 2;
  const u32 feature_ = first_feature() + team_ * kThreadFeatures;
};

}  // namespace cake::reproducible_linear
