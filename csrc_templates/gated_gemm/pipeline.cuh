// What the roles share: the order of a CTA's tiles, and the ring of stages between them.
#pragma once

#include "common/ptx_hopper.cuh"
#include "config.h"
#include "gated_gemm/problem.h"

namespace cake::gated_gemm {

constexpr Dtype kDtype = dtype_named(config::dtype);
constexpr Tiling kTiling{config::backward,  config::take_turns, config::consumer_tokens,
                         config::tile_cols, config::stages,     config::cluster};
constexpr int kTokens = kTiling.tokens(), kFeatures = kTiling.features(), kCols = kTiling.cols;
constexpr int kCluster = kTiling.cluster, kWeightBoxRows = kTiling.weight_box_rows();
static_assert(kDtype != Dtype::kFp32, "the kernel takes 16-bit values only");

struct Tile {
  u32 token, feature;  // its first of each
};

// Clusters take tiles in turn, down a band of tokens and then across, so that those at work
// together share their factors in the L2.
class Schedule {
 public:
  CAKE_DEVICE explicit Schedule(const Projection& of)
      : down_(ceil_div(of.tokens, kCluster * kTokens)),
        across_(ceil_div(of.features, kFeatures)),
        steps_(ceil_div(of.depth, kBoxCols)) {}

  CAKE_DEVICE u32 steps() const { return steps_; }  // of each tile
  CAKE_DEVICE bool has(u32 turn) const { return index(turn) < down_ * across_; }
  static CAKE_DEVICE u32 rank() { return blockIdx.x % kCluster; }

  CAKE_DEVICE Tile tile(u32 turn) const {
    const u32 top = index(turn) / (config::band * across_) * config::band;
    const u32 within = index(turn) - top * across_, height = min<u32>(config::band, down_ - top);
    return {((top + within % height) * kCluster + rank()) * kTokens, within / height * kFeatures};
  }

 private:
  static CAKE_DEVICE u32 index(u32 turn) { return (turn * gridDim.x + blockIdx.x) / kCluster; }

  const u32 down_, across_, steps_;
};

struct Stage {
  u16 x[kTokens][kBoxCols];
  u16 weights[kCols / kWeightBoxRows][kWeightBoxRows][kBoxCols];
};

// A place in the ring.
class Ring {
 public:
  // A stage is free once every warp that reads it, in every CTA that its weights go to, has left
  // it.
  static CAKE_DEVICE void start() {
    constexpr int kReaders =
        (config::take_turns ? 1 : kConsumers) * kWarpgroup / kWarpSize * kCluster;
    for (Gates& each : all_gates()) each.filled.start(1), each.freed.start(kReaders);
  }

  CAKE_DEVICE void advance(u32 steps = 1) {
    index_ += steps;
    parity_ ^= index_ / config::stages % 2;
    index_ %= config::stages;
  }

  CAKE_DEVICE Stage& stage() const {
    extern __shared__ u8 memory[];
    return reinterpret_cast<Stage*>(memory +
                                    -ptx::shared_address(memory) % kStageAlignment)[index_];
  }

  // For the producer. Its copies then count towards the barrier that this returns.
  CAKE_DEVICE const ptx::Barrier& acquire() const {
    gates().freed.wait(parity_ ^ 1);
    gates().filled.arrive_expecting(sizeof(Stage));
    return gates().filled;
  }

  // For each warp of a consumer.
  CAKE_DEVICE void wait() const { gates().filled.wait(parity_); }
  CAKE_DEVICE void release() const {
    if (const u32 lane = threadIdx.x % kWarpSize; lane < kCluster) gates().freed.arrive_in(lane);
  }

 private:
  struct Gates {
    ptx::Barrier filled, freed;
  };

  static CAKE_DEVICE Gates (&all_gates()) [config::stages] {
    __shared__ Gates gates[config::stages];
    return gates;
  } CAKE_DEVICE Gates& gates() const {
    return all_gates()[index_];
  }

  u32 index_ = 0, parity_ = 0;
};

}  // namespace cake::gated_gemm
