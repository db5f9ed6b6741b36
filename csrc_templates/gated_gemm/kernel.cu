// A gated MLP's GEMM with the activation, or its gradients, as the epilogue.
#include "common/gemm/gated_epilogues.cuh"
#include "common/gemm/hopper.cuh"
#include "common/gpu_math.cuh"
#include "config.h"
#include "gated_gemm/problem.h"

namespace cake::gated_gemm {

constexpr Dtype kDtype = dtype_named(config::dtype);
constexpr gemm::Tiling kTiling{weight_layout(config::backward),
                               config::take_turns,
                               config::consumer_tokens,
                               config::tile_cols,
                               config::stages,
                               config::cluster,
                               config::band};

using Activation = GatedActivation<GpuMath<kDtype>, activation_named(config::activation),
                                   config::adjusted, config::match_eager>;
using Pass = If<config::backward, gemm::GatedBackward<kDtype, Activation, kTiling.cols>,
                gemm::GatedForward<kDtype, Activation, kTiling.cols>>;

struct Epilogue : Pass {
  CAKE_DEVICE Epilogue(const Args& args, gemm::Tile tile) : Pass(args.mlp, tile, args.mlp.tokens) {}
};

constexpr BlockShape kBlock = kTiling.block();

extern "C" __global__ void __cluster_dims__(config::cluster) __launch_bounds__(kBlock.threads, 1)
    gated_gemm_kernel(const __grid_constant__ Args args) {
  gemm::HopperGemm<kTiling, kDtype, Epilogue>::run(args);
}

}  // namespace cake::gated_gemm

template __global__ void
cake::declare_block<cake::gated_gemm::kBlock.threads, cake::gated_gemm::kBlock.shared_bytes>();
