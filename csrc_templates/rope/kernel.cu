// RoPE, alone or after RMSNorm, and their gradients. A CTA works on one of Q, K and V. For the
// norm's gradient it stays for its share of the tokens, and stores its part of the weight's.
#include "common/rows/partial_sums.cuh"
#include "rope/team.cuh"
#include "rope/tile.cuh"
// After the GPU's `widen` and `narrow`.
#include "rope/head.h"

namespace cake::rope {

constexpr int kResident = max(config::resident_threads / config::threads, 1);

struct OneWarp {
  template <class Body>
  static CAKE_DEVICE void for_each(int first, int end, Body body) {
    for (int i = first + threadIdx.x; i < end; i += kWarpSize) body(i);
  }

  // In the order of normalize.h, of whose groups a head has at most one for each lane.
  template <class Left, class Right>
  static CAKE_DEVICE float sum_products(u32 cols, Left left, Right right) {
    constexpr int kLanePairs = kSumGroupCols / kWarpSize / 2;
    float running = 0;
    for (u32 group = 0; group * kSumGroupCols < cols; ++group) {
      float terms[kLanePairs];
#pragma unroll
      for (int i = 0; i < kLanePairs; ++i) {
        const u32 col = group * kSumGroupCols + 2 * (threadIdx.x * kLanePairs + i);
        terms[i] = col < cols ? left(col) * right(col) : 0;
        if (col + 1 < cols) terms[i] = fused_multiply_add(left(col + 1), right(col + 1), terms[i]);
      }
      const float sum = Lanes<>::sum(sum_pairwise(terms));
      if (group == threadIdx.x) running = sum;
    }
    __syncwarp();  // other lanes may now overwrite what this one read
    return Lanes<>::sum(running);
  }

  static CAKE_DEVICE u8 encode(Element value, float scale) {
    return CacheEncoder(scale).codes(Run<kDtype, 4>{{{value}}}).word[0];
  }
};

// Calls `body(stream, team)` for each round of this CTA. Some teams of the last may have no work.
template <class Body>
CAKE_DEVICE void for_each_team(const Args& args, Body body) {
  const int which = args.stream_of(kForm, blockIdx.x);
  const Stream& stream = args.stream[which];
  u32 first = (blockIdx.x - stream.first_cta) * blockDim.y;
  if constexpr (!kForm.differentiates_norm()) {
    body(which, first + threadIdx.y);
  } else {
#pragma unroll 1
    for (; first < args.tokens * stream.teams.inner_size; first += stream.ctas * blockDim.y)
      body(which, first + threadIdx.y);
  }
}

// Adds up the teams' parts, which are `pitch` apart, into this CTA's row of the workspace.
CAKE_DEVICE void store_parts(const Args& args, const float* parts, u32 pitch) {
  if (!kHasWeight || !args.workspace) return;
  __syncthreads();
  for (u32 col = threadIdx.y * blockDim.x + threadIdx.x; col < args.cols;
       col += blockDim.x * blockDim.y) {
    float sum = 0;
    for (u32 team = 0; team < blockDim.y; ++team) sum += parts[team * pitch + col];
    args.workspace[u64(blockIdx.x) * args.cols + col] = sum;
  }
}

extern "C" __global__ void __launch_bounds__(config::threads, kResident)
    rope_aligned(const __grid_constant__ Args args) {
  wait_for_previous_kernel();
  if constexpr (kForm.differentiates_norm()) {
    __shared__ Floats parts[config::threads];
    Floats part{};
    for_each_team(args,
                  [&](int stream, u32 team) { HeadTeam(args, stream, team).differentiate(part); });
    parts[threadIdx.y * blockDim.x + threadIdx.x] = part;
    store_parts(args, reinterpret_cast<const float*>(parts), blockDim.x * kRunCols);
  } else {
    for_each_team(args, [&](int stream, u32 team) { HeadTeam(args, stream, team).rotate(); });
  }
}

template <int kCols>
CAKE_DEVICE void differentiate_tiles(const Args& args) {
  using Tile = HeadTile<kCols>;
  constexpr u32 kLanes = kCols / 2 / kTileRunCols, kTeams = config::threads / kLanes;
  const int which = args.stream_of(kForm, blockIdx.x);
  const Stream& stream = args.stream[which];
  const u32 teams = args.tokens * stream.teams.inner_size, stride = stream.ctas * kTeams;
  const u32 token_cols = (args.stream[kQ].heads + args.stream[kK].heads) * kCols;
  typename Tile::Part own[2]{};
#pragma unroll 1
  for (u32 first = (blockIdx.x - stream.first_cta) * kTeams; first < teams; first += stride) {
    const Tile tile(args, which, stream.teams.split(first + threadIdx.y));
    const u32 tokens_left = args.tokens - stream.teams.split(first).outer;
    auto in = tile.load(u64(tokens_left) * token_cols <= kEvictedCols);
    const auto weights = tile.load_weights();
    issue_loads_now(first);
    tile.differentiate(in, weights, own);
  }
  __shared__ typename Tile::Part parts[kTeams][2][kLanes];
  parts[threadIdx.y][0][threadIdx.x] = own[0], parts[threadIdx.y][1][threadIdx.x] = own[1];
  store_parts(args, reinterpret_cast<const float*>(parts), kCols);
}

template <int kCols>
CAKE_DEVICE void run_tiles(const Args& args) {
  if constexpr (kCols > 0) {
    wait_for_previous_kernel();
    if constexpr (kForm.differentiates_norm()) {
      differentiate_tiles<kCols>(args);
    } else {
      constexpr u32 kCtaCols = config::threads * config::heads_per_thread * 2 * kTileRunCols;
      const bool evicts = gridDim.x - blockIdx.x <= kEvictedCols / kCtaCols;
      const u32 team = blockIdx.x * blockDim.y + threadIdx.y;
      HeadTile<kCols>::of_team(args, team).rotate(evicts);
    }
  }
}

extern "C" __global__ void __launch_bounds__(config::threads, kResident)
    rope_tile(const __grid_constant__ Args args) {
  run_tiles<config::tile_cols>(args);
}

extern "C" __global__ void __launch_bounds__(config::threads, 1)
    rope_any(const __grid_constant__ Args args) {
  constexpr bool kSums = kForm.differentiates_norm();
  __shared__ float parts[kSums ? kMaxCols : 1];
  float* const part = parts + threadIdx.y * args.cols;
  wait_for_previous_kernel();
  if (kSums) OneWarp::for_each(0, args.cols, [&](int col) { part[col] = 0; });
  for_each_team(args, [&](int stream, u32 team) {
    const auto [token, index] = args.stream[stream].teams.split(team);
    if (token >= args.tokens) return;
    Head<OneWarp> head(args, stream, token, index);
    kSums ? head.differentiate(part) : head.rotate();
  });
  if (kSums) store_parts(args, parts, args.cols);
}

extern "C" __global__ void __launch_bounds__(kPartialSumThreads, 2)
    rope_weight_grads(const PartialSums sums) {
  if constexpr (config::backward && kHasWeight) {
    wait_for_previous_kernel();
    add_partial_sums<kWeightDtype>(sums);
  }
}

}  // namespace cake::rope

template __global__ void cake::declare_block<config::threads, 0>();
