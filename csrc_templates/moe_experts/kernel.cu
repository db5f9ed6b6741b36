// The grouped GEMMs of a layer of experts: on the Hopper GEMM or, for few tokens, streamed.
#include "common/gemm/grouped_producers.cuh"
#include "common/gemm/hopper.cuh"
#include "common/gemm/streaming.cuh"
#include "common/gemm/weighted_backward.cuh"
#include "config.h"
#include "moe_experts/problem.h"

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
  CAKE_DEVICE GateUp(const Args& args, const gemm::ExpertTile& tile)
      : GatedForward(args.mlp, tile, tile.end, tile.expert * args.bias_stride) {}
};

using GatesGrad = gemm::WeightedBackward<kDtype, Activation, kCols, kForm.gates()>;

// The product itself, with any bias: among the sorted rows, or as one expert's gradient.
struct Store : gemm::Fragment<kDtype> {
  static constexpr bool kIsWeightGrad = kForm.makes_weight_grad();
  const Args& args;
  const u32 expert;

  CAKE_DEVICE Store(const Args& args, const gemm::ExpertTile& tile)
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
using Producer =
    If<kForm.makes_weight_grad(), gemm::DepthProducer<kTiling>,
       If<kForm.gathers(), gemm::GatheringProducer<kTiling>, gemm::SortedProducer<kTiling>>>;

CAKE_DEVICE void stream(const Args& args) {
  using Gemm = gemm::StreamingGemm<kShare, kDtype, Activation, config::loads>;
  gemm::on_own_strip<kShare.tokens(), kForm.gathers()>(
      args, [&](const Projection& mlp, u32 expert, u32 top, auto source) {
        Gemm(mlp, top, expert * args.bias_stride).run(source);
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
