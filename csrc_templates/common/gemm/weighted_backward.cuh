// The epilogue that makes the gradients of an expert's gate and up, and of its routing weights.
#pragma once

#include "common/gemm/gated_epilogues.cuh"
#include "common/gemm/grouped_schedulers.cuh"

namespace cake::gemm {

// The routing weights of a lane's two rows, which are loaded before the main loop.
class RoutingWeights {
 public:
  static constexpr bool kExist = true;

  CAKE_DEVICE RoutingWeights(const GroupedArgs& args, const ExpertTile& tile)
      : args_(args), n_(tile.n) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      slots_[i] = args.order.slot_of(tile.m + threadIdx.x % kWarpSize / 4 + 8 * i, tile.end);
      weights_[i] = slots_[i] < args.order.rows ? args.weights[slots_[i]] : 0;
    }
  }

  CAKE_DEVICE float of(int which) const { return weights_[which]; }

  CAKE_DEVICE void store_grads(u32 col, float (&grads)[2]) const {
    const u32 part = (n_ + col) / kWeightGradCols;
    const u32 parts = ceil_div(args_.mlp.features, kWeightGradCols);
    Lanes<4>::reduce(Plus(), grads[0], grads[1]);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      ptx::store_if(threadIdx.x % 4 == 0 && slots_[i] < args_.order.rows && part < parts,
                    args_.weights_grad + u64(slots_[i]) * parts + part,
                    Words<1>{bits_of(grads[i])});
    }
  }

 private:
  const GroupedArgs& args_;
  const u32 n_;
  u32 slots_[2];
  float weights_[2];
};

template <Dtype kDtype, class Activation, int kCols, Gates kGates = Gates::kHalves>
class WeightedBackward : public GatedBackward<kDtype, Activation, kCols, kGates> {
  using Base = GatedBackward<kDtype, Activation, kCols, kGates>;

 public:
  CAKE_DEVICE WeightedBackward(const GroupedArgs& args, const ExpertTile& tile)
      : Base(args.mlp, tile, tile.end), weights_(args, tile) {}

  CAKE_DEVICE void run(const float* grads) const { Base::run(grads, weights_); }

 private:
  const RoutingWeights weights_;
};

}  // namespace cake::gemm
