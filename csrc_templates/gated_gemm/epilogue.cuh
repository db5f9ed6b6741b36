// From a warp's sums, of 16 tokens, to what is stored.
#pragma once

#include "common/activations.h"
#include "common/global_memory.cuh"
#include "common/gpu_math.cuh"
#include "gated_gemm/pipeline.cuh"

namespace cake::gated_gemm {

using Sums = float[kCols / 2];

// A lane works on chunks of 8 features: of two tokens, one chunk in each 32 features.
class Epilogue {
 public:
  CAKE_DEVICE Epilogue(const Args& args, u32 token, u32 feature)
      : args_(args), token_(token + threadIdx.x % kWarpSize / 4), feature_(feature) {}

  CAKE_DEVICE void run(Sums& sums) const { config::backward ? backward(sums) : forward(sums); }

  // A token's four lanes ask for its lines of gate and up, long before they are read.
  CAKE_DEVICE void prefetch() const {
    const u32 col = feature_ + quarter() * kBoxCols;
    for (int i = 0; config::backward && i < 4; ++i) {
      const u32 token = token_ + i / 2 * 8;
      const bool live =
          quarter() < kFeatures / kBoxCols && token < args_.of.tokens && col < args_.of.features;
      if (live) ptx::prefetch_to_l2(args_.of.projected[i % 2].at(token, col));
    }
  }

 private:
  using Chunk = Run<kDtype, 8>;
  using Activation =
      GatedActivation<GpuMath<kDtype>, ActivationKind<activation_named(config::activation)>,
                      config::adjusted, config::match_eager>;
  static constexpr int kChunks = 2 * kFeatures / 32;

  // Gate and up are rounded before the activation, as they are where PyTorch makes them.
  CAKE_DEVICE void forward(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      if (i % 2 == 0) {
        add_bias(sums, args_.of.bias[0], i / 2);
        add_bias(sums + kFeatures / 2, args_.of.bias[1], i / 2);
      }
      const Chunk gate = rounded(sums, i), up = rounded(sums + kFeatures / 2, i);
      Chunk result;
#pragma unroll
      for (int p = 0; p < 4; ++p)
        result.set_pair(p, activation_.forward(activation_.curve(gate.pair(p)), up.pair(p)));
      store(args_.of.out, i, traded(result));
      if (args_.of.projected[0].data) {
        store(args_.of.projected[0], i, traded(gate));
        store(args_.of.projected[1], i, traded(up));
      }
    }
  }

  CAKE_DEVICE void backward(Sums& sums) const {
    constexpr int kAtOnce = min(kChunks, kChunks % 8 ? 6 : 8);
#pragma unroll
    for (int first = 0; first < kChunks; first += kAtOnce) {
      Chunk gates[kAtOnce], ups[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        gates[i] = load(args_.of.projected[0], first + i),
        ups[i] = load(args_.of.projected[1], first + i);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        differentiate(first + i, gates[i], ups[i], traded(rounded(sums, first + i)));
    }
  }

  CAKE_DEVICE void differentiate(int chunk, Chunk gate, Chunk up, Chunk grad) const {
    Chunk gate_grad, up_grad, result;
#pragma unroll
    for (int p = 0; p < 4; ++p) {
      const auto curve = activation_.curve(gate.pair(p));
      const auto of = activation_.backward(curve, gate.pair(p), up.pair(p), grad.pair(p));
      gate_grad.set_pair(p, of.gate);
      up_grad.set_pair(p, of.up);
      result.set_pair(p, activation_.forward(curve, up.pair(p)));
    }
    store(args_.gradient[0], chunk, gate_grad);
    store(args_.gradient[1], chunk, up_grad);
    store(args_.of.out, chunk, result);
  }

  // To one group of 32 features: more at once would not fit in the registers beside the sums.
  CAKE_DEVICE void add_bias(float* sums, const u16* bias, int group) const {
    if (!bias) return;
#pragma unroll
    for (int eight = 4 * group; eight < 4 * group + 4; ++eight) {
      const u16* const two =
          bias + min(feature_ + 8 * eight, args_.of.features - 8) + 2 * quarter();
      const FloatPair pair = Run<kDtype, 2>{{{two[0] | u32(two[1]) << 16}}}.pair(0);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[4 * eight + i] += i % 2 ? pair.high : pair.low;
    }
  }

  // A lane's share of a token's 32 features as the tensor cores leave it: a pair of each eight.
  static CAKE_DEVICE Chunk rounded(const float* sums, int chunk) {
    const float* const first = sums + chunk / 2 * 16 + chunk % 2 * 2;
    Chunk pairs;
#pragma unroll
    for (int p = 0; p < 4; ++p) pairs.set_pair(p, {first[4 * p], first[4 * p + 1]});
    return pairs;
  }

  // The four lanes trade pairs, so that each has a whole eight.
  static CAKE_DEVICE Chunk traded(Chunk pairs) {
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
      const bool upper = quarter() & distance;
#pragma unroll
      for (int low = 0; low < 4; ++low) {
        if (low & distance) continue;
        u32 &first = pairs.word[low], &second = pairs.word[low + distance];
        const u32 received = __shfl_xor_sync(~0u, upper ? first : second, distance);
        first = upper ? received : first;
        second = upper ? second : received;
      }
    }
    return pairs;
  }

  static CAKE_DEVICE u32 quarter() { return threadIdx.x % 4; }

  CAKE_DEVICE bool has(int chunk) const {
    return token_ + chunk % 2 * 8 < args_.of.tokens &&
           feature_ + 8 * quarter() + chunk / 2 * 32 < args_.of.features;
  }
  CAKE_DEVICE Words<4>* at(Rows rows, int chunk) const {
    return reinterpret_cast<Words<4>*>(rows.at(token_ + chunk % 2 * 8, feature_ + 8 * quarter()) +
                                       chunk / 2 * 32);
  }
  CAKE_DEVICE Chunk load(Rows rows, int chunk) const {
    return {ptx::load_if<Access::kReadWrite, 16>(has(chunk), at(rows, chunk))};
  }
  CAKE_DEVICE void store(Rows rows, int chunk, Chunk values) const {
    ptx::store_if(rows.data && has(chunk), at(rows, chunk), values);
  }

  const Args& args_;
  const u32 token_, feature_;
  const Activation activation_{args_.of.adjustments};
};

}  // namespace cake::gated_gemm
