// The grouped GEMMs of a layer of experts: on the Hopper GEMM or, for few tokens, streamed.
#include "common/gemm/gated_epilogues.cuh"
#include "common/gemm/hopper.cuh"
#include "common/gemm/streaming.cuh"
#include "config.h"
#include "moe_experts/producers.cuh"

namespace cake::moe_experts {

constexpr Dtype kDtype = dtype_named(config::dtype);
constexpr Form kForm{stage_named(config::stage), kDtype, config::transposed, config::gated,
                     config::interleaved};
constexpr gemm::Tiling kTiling{kForm.b_layout(),  config::ping_pong,        config::consumer_rows,
                               config::tile_cols, config::stages,           config::cluster,
                               config::band,      kForm.makes_weight_grad()};
constexpr gemm::Share kShare{kForm.stage == Stage::kGateUp, config::row_tiles, config::token_tiles,
                             config::slices, config::warps};
constexpr int kCols = config::tile_cols;

using Activation = GatedActivation<GpuMath<kDtype>, activation_named(config::activation),
                                   config::adjusted, config::match_eager>;

struct GateUp : gemm::GatedForward<kDtype, Activation, kCols, kForm.gates()> {
  CAKE_DEVICE GateUp(const Args& args, const ExpertTile& tile)
      : GatedForward(args.mlp, tile, tile.end, tile.expert * args.bias_stride) {}
};

// The routing weights of a lane's two rows, which are loaded before the main loop.
class RoutingWeights {
 public:
  static constexpr bool kExist = true;

  CAKE_DEVICE RoutingWeights(const Args& args, const ExpertTile& tile) : args_(args), n_(tile.n) {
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
  const Args& args_;
  const u32 n_;
  u32 slots_[2];
  float weights_[2];
};

struct GatesGrad : gemm::GatedBackward<kDtype, Activation, kCols, kForm.gates()> {
  const RoutingWeights weights;

  CAKE_DEVICE GatesGrad(const Args& args, const ExpertTile& tile)
      : GatedBackward(args.mlp, tile, tile.end), weights(args, tile) {}

  CAKE_DEVICE void run(const float* grads) const { GatedBackward::run(grads, weights); }
};

// The product itself, with any bias: among the sorted rows, or as one expert's gradient.
struct Store : gemm::Fragment<kDtype> {
  static constexpr bool kIsWeightGrad = kForm.makes_weight_grad();
  const Args& args;
  const u32 expert;

  CAKE_DEVICE Store(const Args& args, const ExpertTile& tile)
      : Fragment(tile, kIsWeightGrad ? args.size.m : tile.end, args.size.n),
        args(args),
        expert(tile.expert) {}

  CAKE_DEVICE void prefetch() const {}

  CAKE_DEVICE void run(const float* sums) const {
    Rows out = args.mlp.out;
    if (kIsWeightGrad) out.data += expert * args.expert_stride;
    if constexpr (kIsWeightGrad && kForm.stores_transpose()) {
      store_all_transposed<kCols>(out, sums);
    } else {
      const u16* const bias = kForm.stage == Stage::kDown ? args.mlp.bias[0] : nullptr;
      store_all<kCols>(out, sums, {bias, expert * args.bias_stride});
    }
  }
};

using Epilogue = If<kForm.stage == Stage::kGateUp, GateUp,
                    If<kForm.stage == Stage::kGatesGrad, GatesGrad, Store>>;
using Producer = If<kForm.makes_weight_grad(), DepthProducer<kTiling>,
                    If<kForm.gathers(), GatheringProducer<kTiling>, SortedProducer<kTiling>>>;

// A CTA takes some features of one strip of rows. The grid has room for the most strips.
CAKE_DEVICE void stream(const Args& args) {
  constexpr int kRows = kShare.tokens();
  const Strips<kRows> strips(args.order);
  if (blockIdx.y >= strips.total()) return;
  const auto owner = strips.owner_of(blockIdx.y);
  Projection own = args.mlp;
  own.tokens = owner.end;
#pragma unroll
  for (Rows& weight : own.weight) weight.data += owner.expert * args.expert_stride;
  const u32 top = owner.start + (blockIdx.y - owner.first_strip) * kRows;
  using Gemm = gemm::StreamingGemm<kShare, kDtype, Activation, config::loads>;
  Gemm(own, top, owner.expert * args.bias_stride).run([&](u32 row) {
    return kForm.gathers() ? min(args.order.token_of(row, owner.end), args.order.tokens - 1) : row;
  });
}

constexpr BlockShape kBlock = config::streams ? kShare.block() : kTiling.block();

extern "C" __global__ void __launch_bounds__(kBlock.threads, 1)
    moe_experts_streamed(const Args args) {
  if constexpr (config::streams) {
    wait_for_previous_kernel();
    stream(args);
  }
}

extern "C" __global__ void __cluster_dims__(config::cluster) __launch_bounds__(kBlock.threads, 1)
    moe_experts_tiled(const __grid_constant__ Args args) {
  if constexpr (!config::streams) gemm::HopperGemm<kTiling, kDtype, Epilogue, Producer>::run(args);
}

}  // namespace cake::moe_experts

template __global__ void
cake::declare_block<cake::moe_experts::kBlock.threads, cake::moe_experts::kBlock.shared_bytes>();
