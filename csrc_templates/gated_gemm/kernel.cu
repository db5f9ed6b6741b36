// A gated MLP's GEMM with the activation, or its gradients, as the epilogue.
#include "common/activations.h"
#include "common/gemm/fragment.cuh"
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

class Epilogue : gemm::Fragment<kDtype, Args> {
 public:
  CAKE_DEVICE Epilogue(const Args& args, u32 token, u32 feature)
      : Fragment(args, token, feature), mlp_(args.mlp) {}

  CAKE_DEVICE void prefetch() const {
    if constexpr (config::backward) {
      for (int i = 0; i < 4; ++i) Fragment::prefetch(mlp_.projected[i % 2], i / 2, kFeatures);
    }
  }

  CAKE_DEVICE void run(float* sums) const {
    config::backward ? backward(sums) : forward(sums, sums + kFeatures / 2);
  }

 private:
  using Activation = GatedActivation<GpuMath<kDtype>, activation_named(config::activation),
                                     config::adjusted, config::match_eager>;
  static constexpr int kFeatures = kTiling.tile_n(), kChunks = 2 * kFeatures / 32;

  // Gate and up are rounded before the activation, as they are where PyTorch makes them.
  CAKE_DEVICE void forward(float* gates, float* ups) const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      if (i % 2 == 0) {
        add_bias(gates, mlp_.bias[0], i / 2);
        add_bias(ups, mlp_.bias[1], i / 2);
      }
      const Chunk gate = rounded(gates, i), up = rounded(ups, i);
      Chunk result;
#pragma unroll
      for (int p = 0; p < 4; ++p)
        result.set_pair(p, activation_.forward(activation_.curve(gate.pair(p)), up.pair(p)));
      store(mlp_.out, i, transposed(result));
      if (mlp_.projected[0].data) {
        store(mlp_.projected[0], i, transposed(gate));
        store(mlp_.projected[1], i, transposed(up));
      }
    }
  }

  CAKE_DEVICE void backward(const float* grads) const {
    constexpr int kAtOnce = min(kChunks, kChunks % 8 ? 6 : 8);
#pragma unroll
    for (int first = 0; first < kChunks; first += kAtOnce) {
      Chunk gates[kAtOnce], ups[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        gates[i] = load(mlp_.projected[0], first + i);
        ups[i] = load(mlp_.projected[1], first + i);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        differentiate(first + i, gates[i], ups[i], transposed(rounded(grads, first + i)));
    }
  }

  CAKE_DEVICE void differentiate(int chunk, Chunk gate, Chunk up, Chunk grad) const {
    Chunk gate_grad, up_grad, result;
#pragma unroll
    for (int p = 0; p < 4; ++p) {
      const auto curve = activation_.curve(gate.pair(p));
      const auto grads = activation_.backward(curve, gate.pair(p), up.pair(p), grad.pair(p));
      gate_grad.set_pair(p, grads.gate);
      up_grad.set_pair(p, grads.up);
      result.set_pair(p, activation_.forward(curve, up.pair(p)));
    }
    store(mlp_.gradient[0], chunk, gate_grad);
    store(mlp_.gradient[1], chunk, up_grad);
    store(mlp_.out, chunk, result);
  }

  const Projection& mlp_;
  const Activation activation_{mlp_.adjustments};
};

constexpr BlockShape kBlock = kTiling.block();

extern "C" __global__ void __cluster_dims__(config::cluster) __launch_bounds__(kBlock.threads, 1)
    gated_gemm_kernel(const __grid_constant__ Args args) {
  gemm::HopperGemm<kTiling, kDtype, Epilogue>::run(args);
}

}  // namespace cake::gated_gemm

template __global__ void
cake::declare_block<cake::gated_gemm::kBlock.threads, cake::gated_gemm::kBlock.shared_bytes>();
