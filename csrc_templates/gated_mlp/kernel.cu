// A gated MLP's GEMMs for a few tokens.
#include "common/activations.h"
#include "common/gemm/prefetch.cuh"
#include "common/gemm/streaming.cuh"
#include "config.h"

namespace cake::gated_mlp {

constexpr Dtype kDtype = dtype_named(config::dtype);
constexpr gemm::Share kShare{config::gated, config::row_tiles, config::token_tiles, config::slices,
                             config::warps};
constexpr int kThreads = kShare.block().threads, kTokens = kShare.tokens();
constexpr int kFeatures = kShare.features();

using Activation = GatedActivation<GpuMath<kDtype>, activation_named(config::activation),
                                   config::adjusted, config::match_eager>;
using Gemm = gemm::StreamingGemm<kShare, kDtype, Activation, config::loads>;

// Promising only one CTA an SM stops ptxas from delaying loads to save registers.
extern "C" __global__ void __launch_bounds__(kThreads, 1) gated_mlp_decode(const Projection args) {
  gemm::prefetch_weight<config::prefetch, config::gated>(args, blockIdx.x * kFeatures, kFeatures,
                                                         args.depth * sizeof(u16));
  wait_for_previous_kernel();
  Gemm(args, blockIdx.y * kTokens).run([](u32 token) { return token; });
}

}  // namespace cake::gated_mlp

template __global__ void cake::declare_block<cake::gated_mlp::kThreads, 0>();
