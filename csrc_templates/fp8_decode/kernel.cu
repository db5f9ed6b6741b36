// Block-scaled FP8 GEMMs for a few tokens, dense or grouped.
#include "common/activations.h"
#include "common/gemm/grouped_schedulers.cuh"
#include "common/gemm/prefetch.cuh"
#include "config.h"
#include "fp8_decode/streaming.cuh"

namespace cake::fp8_decode {

using Args = gemm::Fp8Args;

constexpr Dtype kDtype = dtype_named(config::dtype);
constexpr gemm::Fp8Form kForm{gemm::fp8_stage_named(config::stage), config::grouped, kDtype};
constexpr gemm::Share kShare{kForm.is_gate_up(), config::row_tiles, config::token_tiles,
                             config::slices, config::warps};
constexpr int kThreads = kShare.block().threads, kTokens = kShare.tokens();
constexpr int kFeatures = kShare.features();

using Activation = GatedActivation<GpuMath<kDtype>, activation_named(config::activation),
                                   config::adjusted, config::match_eager>;

template <bool kQuantizes>
CAKE_DEVICE void run(const Args& args) {
  using Gemm = Fp8StreamingGemm<kShare, kDtype, Activation, config::loads, kQuantizes>;
  const auto multiply = [&](const Projection& mlp, u32 expert, u32 top, auto source) {
    Gemm(args, mlp, expert, top, source).run();
  };
  gemm::prefetch_weight<config::prefetch, kForm.is_gate_up()>(args.mlp, blockIdx.x * kFeatures,
                                                              kFeatures, args.mlp.depth);
  wait_for_previous_kernel();
  if constexpr (kForm.grouped) {
    gemm::on_own_strip<kTokens, kForm.gathers()>(args, multiply);
  } else {
    multiply(args.mlp, 0, blockIdx.y * kTokens, [](u32 token) { return token; });
  }
}

// Promising only one CTA an SM stops ptxas from delaying loads to save registers.
extern "C" __global__ void __launch_bounds__(kThreads, 1) fp8_decode_codes(const Args args) {
  run<false>(args);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) fp8_decode_values(const Args args) {
  run<true>(args);
}

}  // namespace cake::fp8_decode

template __global__ void cake::declare_block<cake::fp8_decode::kThreads, 0>();
