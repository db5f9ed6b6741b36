// The activation of a block of gate and a block of up, as fp8_block codes. The four lanes of a row
// hold all 128 of its results, so they find its scale with two shuffles.
#pragma once

#include "common/activations.h"
#include "common/formats/encoders.cuh"
#include "common/gemm/fp8.h"
#include "common/gemm/fragment.cuh"
#include "common/gpu_math.cuh"

namespace cake::fp8_gemm {

constexpr Format kFormat = format_named("fp8_block");

// Gate, up and the activation are each rounded, as they are where separate kernels make them.
template <Dtype kDtype, class Activation>
class GatedQuantize : gemm::Fragment<kDtype> {
  using Base = gemm::Fragment<kDtype>;
  using Base::rounded, Base::store, Base::transposed, typename Base::Chunk;
  using Encoder = GeneralEncoder<kFormat, kDtype, __CUDA_ARCH__>;
  static constexpr int kChunks = gemm::kScaleBlock / 16;

 public:
  CAKE_DEVICE GatedQuantize(const gemm::Fp8Args& args, gemm::Tile tile, u32 end, u32 expert)
      : Base(tile, end, args.mlp.features), args_(args), bias_offset_(expert * args.bias_stride) {}

  CAKE_DEVICE void prefetch() const {}

  // Each phase is straight code, so that the latencies of its elements overlap.
  CAKE_DEVICE void run(const float* sums) const {
    Chunk projected[2][kChunks];
    if (mlp_.bias[0] || mlp_.bias[1]) {
      round(sums, projected, mlp_.bias[0], mlp_.bias[1]);
    } else {
      round(sums, projected, nullptr, nullptr);
    }
    if (mlp_.projected[0].data) {
#pragma unroll
      for (int i = 0; i < 2 * kChunks; ++i)
        store(mlp_.projected[i / kChunks], i % kChunks,
              transposed(projected[i / kChunks][i % kChunks]));
    }
    Chunk results[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) results[i] = activate(projected[0][i], projected[1][i]);
#pragma unroll
    for (int r = 0; r < 2; ++r) quantize_row(r, results);
  }

 private:
  CAKE_DEVICE void round(const float* sums, Chunk (&projected)[2][kChunks], const u16* gate_bias,
                         const u16* up_bias) const {
#pragma unroll
    for (int i = 0; i < 2 * kChunks; i += 2) {
      const int half = i / kChunks, chunk = i % kChunks;
      const auto group = rounded(sums + half * gemm::kScaleBlock / 2, chunk / 2,
                                 {half ? up_bias : gate_bias, bias_offset_});
      projected[half][chunk] = group.row[0], projected[half][chunk + 1] = group.row[1];
    }
  }

  CAKE_DEVICE Chunk activate(Chunk gate, Chunk up) const {
    Chunk result;
#pragma unroll
    for (int p = 0; p < 4; ++p)
      result.set_pair(p, activation_.forward(activation_.curve(gate.pair(p)), up.pair(p)));
    return result;
  }

  CAKE_DEVICE void quantize_row(int r, Chunk (&results)[kChunks]) const {
    auto amax = Encoder::start();
#pragma unroll
    for (int i = r; i < kChunks; i += 2) {
      results[i] = transposed(results[i]);
      if (this->col(i) < this->cols_) amax.add(results[i]);
    }
    amax.template reduce_lanes<4>();
    const Encoder encoder(amax, ScaleRule{});
    float* const scale = args_.scales.out.at(0, this->row(r), this->col_ / gemm::kScaleBlock);
    ptx::store_if(this->quarter() == 0 && this->has(r), scale, Words<1>{encoder.scale()});
    u16* const codes = mlp_.out.at(this->row(r), this->col(0) / 2);
#pragma unroll
    for (int i = r; i < kChunks; i += 2)
      ptx::store_if(this->has(i), codes + i / 2 * 16, encoder.codes(results[i]));
  }

  const gemm::Fp8Args& args_;
  const Projection& mlp_ = args_.mlp;
  const u32 bias_offset_;
  const Activation activation_{mlp_.adjustments};
};

}  // namespace cake::fp8_gemm
