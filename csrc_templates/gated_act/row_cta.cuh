// The kernel of fp8_row, with one row a CTA.
#pragma once

#include "gated_act/geometry.h"
#include "gated_act/source.cuh"

namespace cake::gated_act {

constexpr RowWalk kWalk{config::row_threads, config::chunks_per_thread};

template <Fit kFit>
class RowCta {
 public:
  CAKE_DEVICE explicit RowCta(const Args& args) : args_(args) {}

  CAKE_DEVICE void run() const {
    __shared__ u32 maxima[kWarpSize];
    u32* const scale = reinterpret_cast<u32*>(args_.rowwise.scales) + row_;
    if (kLeavesPadding && !live_) {
      if (threadIdx.x == 0) *scale = 0;
      return;
    }
    auto amax = Encoder::start();
#pragma unroll 1
    for (u32 first = 0; first < chunks_; first += kLoads * blockDim.x)
      compute_and_keep(first, amax);
    amax.template reduce_row<Cta<>>(maxima);

    const Encoder encoder(amax, args_.rule);
    if (threadIdx.x == 0) *scale = live_ ? encoder.scale() : 0;
    // A thread comes back to the chunks that it kept itself.
    u32 chunk = threadIdx.x;
#pragma unroll 2
    for (; chunk < kept_; chunk += blockDim.x) {
#pragma unroll
      for (int p = 0; p < kParts; ++p) write(p, chunk, encoder.codes(kept(p, chunk)));
    }
#pragma unroll 1
    for (; chunk < chunks_; chunk += blockDim.x) {
      const Results results = compute(load(chunk));
#pragma unroll
      for (int p = 0; p < kParts; ++p) write(p, chunk, encoder.codes(results.part[p]));
    }
  }

 private:
  static constexpr int kLoads = kWalk.chunks_per_thread, kChunkCols = RowWalk::kChunkCols;
  // Coherent loads, since ptxas would delay read-only ones past a barrier.
  using Memory = GlobalMemory<kFit, kFit == Fit::kAny ? Access::kReadOnly : Access::kReadWrite>;
  using Values = Source<Memory, kChunkCols>;
  using Inputs = typename Values::Inputs;
  using Results = typename Values::Results;

  CAKE_DEVICE void compute_and_keep(u32 first, Encoder::Maximum& amax) const {
    Inputs inputs[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) inputs[i] = load(first + i * blockDim.x + threadIdx.x);
    // Without this barrier and the branch below, ptxas would issue each chunk's loads after the
    // last one's arithmetic, to save registers.
    if constexpr (kLoads > 1) __syncthreads();
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const u32 chunk = first + i * blockDim.x + threadIdx.x;
      if (chunk / kWarpSize * kWarpSize >= chunks_) break;
      const Results results = compute(inputs[i]);
#pragma unroll
      for (int p = 0; p < kParts; ++p) {
        amax.add(results.part[p]);
        if (chunk < kept_) kept(p, chunk) = results.part[p];
      }
      if constexpr (kForm.sums_rows()) {
        values_.sum_weight_grad(chunk < chunks_, row_, chunk * kChunkCols, results.weight_grad);
      }
    }
  }

  // Threads past the row's end read its last chunk again, which changes no maximum.
  CAKE_DEVICE Inputs load(u32 chunk) const {
    return live_ ? values_.load(row_, min(chunk, chunks_ - 1) * kChunkCols) : Inputs{};
  }

  CAKE_DEVICE Results compute(const Inputs& in) const {
    return live_ ? values_.compute(in) : Results{};
  }

  CAKE_DEVICE typename Values::Chunk& kept(int part, u32 chunk) const {
    extern __shared__ Words<4> kept_chunks[];
    return reinterpret_cast<typename Values::Chunk*>(kept_chunks)[part * kept_ + chunk];
  }

  CAKE_DEVICE void write(int part, u32 chunk, Words<kChunkCols / 4> codes) const {
    const u32 col = chunk * kChunkCols;
    u8* const to =
        args_.rowwise.codes + (u64(row_) * args_.width(kForm) + (part * args_.cols + col));
    Memory::store(to, codes, kFit == Fit::kAny ? args_.cols - col : 1);
  }

  const Args& args_;
  const u32 row_ = blockIdx.x;  // counted through all matrices
  const bool live_ =
      !config::skip_padding || args_.experts.is_live(row_ / args_.rows, row_ % args_.rows);
  const u32 chunks_ = RowWalk::chunks(args_.cols), kept_ = RowWalk::kept_chunks(kForm, args_.cols);
  const Values values_{args_, gridDim.x - row_};
};

}  // namespace cake::gated_act
