// Block-scaled FP8 GEMMs on the Hopper GEMM, dense or grouped.
#include "common/gemm/box_store.cuh"
#include "common/gemm/grouped_producers.cuh"
#include "common/gemm/hopper.cuh"
#include "common/gemm/prefetch.cuh"
#include "common/gemm/weighted_backward.cuh"
#include "config.h"
#include "fp8_gemm/quantizing_epilogue.cuh"

namespace cake::fp8_gemm {

using Args = gemm::Fp8Args;

constexpr Dtype kDtype = dtype_named(config::dtype);
constexpr gemm::Fp8Form kForm{gemm::fp8_stage_named(config::stage), config::grouped, kDtype};

CAKE_INLINE constexpr gemm::Tiling tiling() {
  gemm::Tiling tiling{kForm.b_layout(), config::ping_pong, config::consumer_rows, config::tile_cols,
                      config::stages,   config::cluster,   config::band};
  tiling.reads_b_once = config::evict_first, tiling.block_scaled = true;
  tiling.store_boxes = config::store_boxes, tiling.unroll = config::unroll;
  return tiling;
}
constexpr gemm::Tiling kTiling = tiling();

using Activation = GatedActivation<GpuMath<kDtype>, activation_named(config::activation),
                                   config::adjusted, config::match_eager>;

class Store : gemm::BoxStore<kTiling, kDtype> {
 public:
  CAKE_DEVICE Store(const Args& args, gemm::Tile tile, u32 end, u32 expert)
      : BoxStore(tile, end, args.size.n), args_(args), bias_offset_(expert * args.bias_stride) {}

  CAKE_DEVICE void prefetch() const {}

  CAKE_DEVICE void run(const float* sums) const {
    store_all(args_.operands.out, args_.mlp.out, sums, {args_.mlp.bias[0], bias_offset_});
  }

 private:
  const Args& args_;
  const u32 bias_offset_;
};

// A dense GEMM is one expert with all the rows.
template <class Pass>
struct OnAnyTile : Pass {
  CAKE_DEVICE OnAnyTile(const Args& args, gemm::Tile tile) : Pass(args, tile, args.size.m, 0) {}
  CAKE_DEVICE OnAnyTile(const Args& args, const gemm::ExpertTile& tile)
      : Pass(args, tile, tile.end, tile.expert) {}
};

using Epilogue = If<kForm.stage == gemm::Fp8Stage::kGatesGrad,
                    gemm::WeightedBackward<kDtype, Activation, config::tile_cols>,
                    OnAnyTile<If<kForm.is_gate_up(), GatedQuantize<kDtype, Activation>, Store>>>;
using Producer = If<kForm.gathers(), gemm::GatheringProducer<kTiling>,
                    If<kForm.grouped, gemm::SortedProducer<kTiling>, gemm::DenseProducer<kTiling>>>;

constexpr BlockShape kBlock = kTiling.block();

extern "C" __global__ void __cluster_dims__(config::cluster) __launch_bounds__(kBlock.threads, 1)
    fp8_gemm_kernel(const __grid_constant__ Args args) {
  if constexpr (config::prefetch > 0) {
    constexpr int kTileN = kTiling.tile_n();
    const gemm::Tile first = gemm::TileScheduler<kTiling>(args).tile(0);
    if (first.m == 0)
      gemm::prefetch_weight<config::prefetch, kForm.is_gate_up()>(args.mlp, first.n, kTileN,
                                                                  args.mlp.depth);
  }
  gemm::HopperGemm<kTiling, kDtype, Epilogue, Producer>::run(args);
}

}  // namespace cake::fp8_gemm

template __global__ void
cake::declare_block<cake::fp8_gemm::kBlock.threads, cake::fp8_gemm::kBlock.shared_bytes>();
