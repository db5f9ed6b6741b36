// The first two phases of every CUDA kernel: load a chunk of a row, and compute its values.
#pragma once

#include "common/formats/encoders.cuh"
#include "common/global_memory.cuh"
#include "common/gpu_math.cuh"
#include "gated_act/configured.h"

namespace cake::gated_act {

constexpr int kArch = config::software_fp8 ? 800 : __CUDA_ARCH__;
using Encoder = EncoderOf<kFormat, kDtype, kArch>;

// A chunk is N columns of each part. Rows are counted through all matrices.
template <class Memory, int N>
class Source {
  static constexpr int kGates = N / kColsPerGate;

 public:
  using Chunk = Run<kDtype, N>;
  struct Inputs {
    Run<kDtype, 2 * kGates> gated;  // gates then ups, or interleaved
    Run<kDtype, kGates> grad;
    float weight;
  };
  struct Results {
    Chunk part[kOutputs];
    float weight_grad;  // this chunk's share of it
  };

  // Evict-first lines leave the L2 to the outputs, which then need not reach memory during the
  // call. But an L2 full of dirty lines slows the stream, so only the input's end is marked.
  CAKE_DEVICE Source(const Args& args, u32 rows_left)
      : args_(args), near_end_(u64(rows_left) * args.cols <= kEvictedCols) {}

  CAKE_DEVICE Inputs load(u32 row, u32 col) const {
    const int first = col / kColsPerGate, room = int(args_.cols / kColsPerGate) - first;
    Inputs in{};
    if constexpr (kInterleaved) {
      const Element* const pairs = element_at(args_.gate, args_.gate_stride, row, 2 * first);
      in.gated = read<2 * kGates>(pairs, 2 * room);
    } else {
      const Chunk gate = read<N>(element_at(args_.gate, args_.gate_stride, row, col), room);
      const Element* const up = element_at(args_.up, args_.up_stride, row, col);
      in.gated = join(gate, kForm.has_up() ? read<N>(up, room) : gate);
    }
    if constexpr (kForm.backward()) {
      in.grad = read<kGates>(element_at(args_.grad, args_.grad_stride, row, first), room);
    }
    if constexpr (config::weighted) in.weight = __ldg(args_.row_weights + row);
    return in;
  }

  CAKE_DEVICE Results compute(const Inputs& in) const {
    Results out{};
    if constexpr (kStage == Stage::kQuantize) {
#pragma unroll
      for (int i = 0; i < Chunk::kWords; ++i) out.part[0].word[i] = in.gated.word[i];
    } else {
      activate(in, out);
    }
    return out;
  }

  // Adds up the shares of neighbouring lanes. Every lane of a warp must call this.
  CAKE_DEVICE void sum_weight_grad(bool in_range, u32 row, u32 col, float share) const {
    const float sum = Lanes<kSumCols / N>::sum(in_range ? share : 0);
    if (in_range && col % kSumCols == 0 && args_.workspace) {
      args_.workspace[u64(row) * args_.sums_per_row() + col / kSumCols] = sum;
    }
  }

 private:
  static constexpr int kInputs = 1 + kForm.has_up() + kForm.backward();
  static constexpr u64 kEvictedCols =
      (u64(config::evict_first_mib) << 20) / sizeof(Element) / kInputs * kColsPerGate;

  template <int kCount>
  CAKE_DEVICE Run<kDtype, kCount> read(const Element* values, int room) const {
    const auto policy = ptx::evict_first_if<(kEvictedCols > 0)>(near_end_);
    return Memory::template load<kDtype, kCount>(values, room, policy);
  }

  CAKE_DEVICE void activate(const Inputs& in, Results& out) const {
    constexpr int kPairs = kGates / 2;
    const Formula<GpuMath<kDtype>> formula(args_);
    float terms[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      FloatPair gate = in.gated.pair(kInterleaved ? 2 * i : i);
      FloatPair up = in.gated.pair(kInterleaved ? 2 * i + 1 : kPairs + i);
      if constexpr (kInterleaved) transpose(gate, up);
      auto [part, recomputed, term] =
          formula(formula.curve(gate), gate, up, in.grad.pair(i), in.weight);
      if constexpr (kColsPerGate == 2) {
        transpose(part[0], part[1]);
        out.part[0].set_pair(2 * i, part[0]);
        out.part[0].set_pair(2 * i + 1, part[1]);
      } else {
#pragma unroll
        for (int p = 0; p < kParts; ++p) out.part[p].set_pair(i, part[p]);
      }
      if constexpr (kForm.recomputes()) out.part[kOutputs - 1].set_pair(i, recomputed);
      terms[i] = term.low + term.high;
    }
    out.weight_grad = sum_pairwise(terms);
  }

  static CAKE_DEVICE void transpose(FloatPair& first, FloatPair& second) {
    const float corner = first.high;
    first.high = second.low;
    second.low = corner;
  }

  const Args& args_;
  const bool near_end_;
};

}  // namespace cake::gated_act
