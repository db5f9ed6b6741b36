// Epilogues that apply a gated activation, or its gradients, to kCols columns of accumulators.
// With Gates::kHalves, `projected` and `gradient` are gate's and up's. Otherwise only the first of
// each is used. The rows from `end` on are not this tile's.
#pragma once

#include "common/activations.h"
#include "common/gemm/fragment.cuh"
#include "common/gpu_math.cuh"

namespace cake::gemm {

// Of two words that each hold a gate and its up, the gates or the ups. It is its own inverse.
CAKE_DEVICE u32 low_halves(u32 first, u32 second) { return __byte_perm(first, second, 0x5410); }
CAKE_DEVICE u32 high_halves(u32 first, u32 second) { return __byte_perm(first, second, 0x7632); }

// Gate and up are rounded before the activation, as they are where PyTorch makes them.
template <Dtype kDtype, class Activation, int kCols, Gates kGates = Gates::kHalves>
class GatedForward : Fragment<kDtype> {
  using Base = Fragment<kDtype>;
  using Base::rounded, Base::store, Base::transposed, typename Base::Chunk;

 public:
  // This tile's biases start `bias_offset` after those of `mlp`.
  CAKE_DEVICE GatedForward(const Projection& mlp, Tile tile, u32 end, u32 bias_offset = 0)
      : Base(tile, end, mlp.features * (kGates == Gates::kInterleaved ? 2 : 1)),
        mlp_(mlp),
        bias_offset_(bias_offset) {}

  CAKE_DEVICE void prefetch() const {}

  CAKE_DEVICE void run(const float* sums) const {
    constexpr int kGroups = kCols / (kGates == Gates::kHalves ? 64 : 32);
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      const auto first = rounded(sums, g, {mlp_.bias[0], bias_offset_});
      if constexpr (kGates == Gates::kHalves) {
        const auto ups = rounded(sums + kCols / 4, g, {mlp_.bias[1], bias_offset_});
#pragma unroll
        for (int r = 0; r < 2; ++r) of_halves(2 * g + r, first.row[r], ups.row[r]);
      } else {
#pragma unroll
        for (int i = 2 * g; i < 2 * g + 2; ++i) {
          const Chunk projected = transposed(first.row[i % 2]);
          store(mlp_.projected[0], i, projected);
          kGates == Gates::kNone ? of_ungated(i, projected) : of_interleaved(i, projected);
        }
      }
    }
  }

 private:
  CAKE_DEVICE FloatPair activate(FloatPair gate, FloatPair up) const {
    return activation_.forward(activation_.curve(gate), up);
  }

  CAKE_DEVICE void of_halves(int chunk, Chunk gate, Chunk up) const {
    Chunk result;
#pragma unroll
    for (int p = 0; p < 4; ++p) result.set_pair(p, activate(gate.pair(p), up.pair(p)));
    store(mlp_.out, chunk, transposed(result));
    if (mlp_.projected[0].data) {
      store(mlp_.projected[0], chunk, transposed(gate));
      store(mlp_.projected[1], chunk, transposed(up));
    }
  }

  CAKE_DEVICE void of_interleaved(int chunk, Chunk both) const {
    Run<kDtype, 4> result;
#pragma unroll
    for (int p = 0; p < 2; ++p) {
      const FloatPair first = both.pair(2 * p), second = both.pair(2 * p + 1);
      result.set_pair(p, activate({first.low, second.low}, {first.high, second.high}));
    }
    u16* const to = mlp_.out.at(this->row(chunk), this->col(0) / 2) + chunk / 2 * 16;
    ptx::store_if(this->has(chunk), to, result);
  }

  CAKE_DEVICE void of_ungated(int chunk, Chunk values) const {
#pragma unroll
    for (int p = 0; p < 4; ++p) values.set_pair(p, activate(values.pair(p), 1.0f));
    store(mlp_.out, chunk, values);
  }

  const Projection& mlp_;
  const u32 bias_offset_;
  const Activation activation_{mlp_.adjustments};
};

// What multiplies each row of the activation, and receives its gradient in parts of 64 columns.
struct NoRowWeights {
  static constexpr bool kExist = false;

  CAKE_DEVICE float of(int) const { return 1; }
};

// The accumulators are the gradient of the activation, before its row's weight. `out`, if it is
// wanted, is the activation again, times that weight.
template <Dtype kDtype, class Activation, int kCols, Gates kGates = Gates::kHalves>
class GatedBackward : Fragment<kDtype> {
  using Base = Fragment<kDtype>;
  using Base::load, Base::rounded, Base::store, Base::transposed, typename Base::Chunk;

 public:
  CAKE_DEVICE GatedBackward(const Projection& mlp, Tile tile, u32 end)
      : Base(tile, end, mlp.features), mlp_(mlp) {}

  CAKE_DEVICE void prefetch() const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      Base::prefetch(mlp_.projected[0], which, kCols, kGates == Gates::kInterleaved ? 2 : 1);
      if (kGates == Gates::kHalves) Base::prefetch(mlp_.projected[1], which, kCols);
    }
  }

  template <class RowWeights = NoRowWeights>
  CAKE_DEVICE void run(const float* sums, RowWeights weights = {}) const {
    // As many chunks are on their way as the registers hold.
    constexpr int kChunks = kCols / 16, kAhead = RowWeights::kExist ? 6 : 8;
    Both inputs[kChunks];
    float weight_grads[2] = {};
#pragma unroll
    for (int i = 0; i < kAhead; ++i) inputs[i] = load_both(i);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      // The branch also keeps ptxas from mixing the chunks' arithmetic until it spills.
      if (this->has_group(i / 2)) {
        const Chunk grad = transposed(rounded(sums, i / 2).row[i % 2]);
        weight_grads[i % 2] += differentiate(i, inputs[i], grad, weights.of(i % 2));
      }
      if (i + kAhead < kChunks) inputs[i + kAhead] = load_both(i + kAhead);
      if constexpr (RowWeights::kExist) {
        if (i % 4 < 3) continue;
        weights.store_grads(i / 4 * 64, weight_grads);
        weight_grads[0] = weight_grads[1] = 0;
      }
    }
  }

 private:
  struct Both {
    Chunk gate, up;
  };

  // Returns the chunk's part of its weight's gradient.
  CAKE_DEVICE float differentiate(int chunk, Both in, Chunk grad, float weight) const {
    Both grads;
    Chunk result;
    FloatPair weight_grad;
#pragma unroll
    for (int p = 0; p < 4; ++p) {
      const FloatPair gate = in.gate.pair(p), up = kGates == Gates::kNone ? 1.0f : in.up.pair(p);
      const auto curve = activation_.curve(gate);
      const auto found = activation_.backward(curve, gate, up, grad.pair(p) * weight);
      const FloatPair activated = activation_.forward(curve, up);
      grads.gate.set_pair(p, found.gate);
      grads.up.set_pair(p, found.up);
      result.set_pair(p, activated * weight);
      weight_grad = fused_multiply_add(activated, grad.pair(p), weight_grad);
    }
    store_both(chunk, grads);
    store(mlp_.out, chunk, result);
    return weight_grad.low + weight_grad.high;
  }

  CAKE_DEVICE u16* interleaved_at(Rows rows, int chunk) const {
    return rows.at(this->row(chunk), 2 * this->col(0)) + chunk / 2 * 64;
  }

  CAKE_DEVICE Both load_both(int chunk) const {
    if constexpr (kGates != Gates::kInterleaved) {
      return {load(mlp_.projected[0], chunk),
              kGates == Gates::kHalves ? load(mlp_.projected[1], chunk) : Chunk{}};
    } else {
      Both both;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u16* const from = interleaved_at(mlp_.projected[0], chunk) + 8 * half;
        const Words<4> pairs = ptx::load_if<Access::kReadWrite, 16>(this->has(chunk), from);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          both.gate.word[2 * half + i] = low_halves(pairs.word[2 * i], pairs.word[2 * i + 1]);
          both.up.word[2 * half + i] = high_halves(pairs.word[2 * i], pairs.word[2 * i + 1]);
        }
      }
      return both;
    }
  }

  CAKE_DEVICE void store_both(int chunk, Both grads) const {
    if constexpr (kGates != Gates::kInterleaved) {
      store(mlp_.gradient[0], chunk, grads.gate);
      if (kGates == Gates::kHalves) store(mlp_.gradient[1], chunk, grads.up);
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 *const gate = grads.gate.word + 2 * half, *const up = grads.up.word + 2 * half;
        const Words<4> pairs{low_halves(gate[0], up[0]), high_halves(gate[0], up[0]),
                             low_halves(gate[1], up[1]), high_halves(gate[1], up[1])};
        ptx::store_if(this->has(chunk), interleaved_at(mlp_.gradient[0], chunk) + 8 * half, pairs);
      }
    }
  }

  const Projection& mlp_;
  const Activation activation_{mlp_.adjustments};
};

}  // namespace cake::gemm
