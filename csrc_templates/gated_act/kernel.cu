// Fused SwiGLU + MXFP8 quantization, forward and backward, with one tile a CTA.
#include "common/float_pair.cuh"
#include "common/global_memory.cuh"
#include "common/mxfp8.cuh"
#include "common/transposer.cuh"
#include "config.h"
#include "gated_act/problem.h"
#include "gated_act/swiglu.h"

namespace cake::gated_act {

constexpr Form kForm{config::backward, config::rowwise, config::colwise};
constexpr Tile kTile{config::tile_rows, config::tile_cols, config::rows_per_thread,
                     config::cols_per_thread, config::band_tiles};
static_assert(kTile.flaw(kForm) == nullptr, "impossible tile: see Tile::flaw");

constexpr int kArch = config::software_fp8 ? 800 : __CUDA_ARCH__;
constexpr BlockShape kBlock = kTile.block(kForm);
constexpr int kParts = kForm.parts(), kThreads = kBlock.threads;
constexpr int kRows = kTile.rows, kCols = kTile.cols, kPasses = kTile.rows_per_thread;
constexpr int kThreadsAcross = kTile.threads_across(), kThreadsDown = kTile.threads_down();
// Rows of a column that a thread quantizes at once: 16 where it has as many, for 16-byte stores.
constexpr int kColumnRun = kRows >= 64 && kPasses * kParts >= 2 ? 16 : 8;

// What a thread holds of one row.
constexpr int kChunkCols = kTile.cols_per_thread, kChunkWords = kChunkCols / 2;
using Chunk = Words<kChunkWords>;
struct Inputs {
  Chunk gate, up, grad;
};
struct Results {
  Chunk part[kParts];
};

// 1 / (1 + 2^t), correctly rounded, with no branch for very negative gates.
CAKE_DEVICE FloatPair sigmoid(FloatPair gate) {
  const FloatPair minus_d = -1.0f - (gate * kMinusLog2E).map(ptx::exp2_approx);
  // The factors keep the estimate out of the range that the instruction flushes to zero.
  const FloatPair estimate = 0.25f * (-0.25f * minus_d).map(ptx::reciprocal_approx);
  // One Newton step. An infinite d makes it NaN, which saturates to the right answer, 0.
  const FloatPair error = fused_multiply_add(minus_d, estimate, 1.0f);
  return {ptx::fma_saturated(estimate.low, error.low, estimate.low),
          ptx::fma_saturated(estimate.high, error.high, estimate.high)};
}

CAKE_DEVICE Results activate(const Inputs& in) {
  Results out;
#pragma unroll
  for (int i = 0; i < kChunkWords; ++i) {
    const FloatPair gate = FloatPair::widen(in.gate.word[i]);
    const FloatPair up = FloatPair::widen(in.up.word[i]), grad = FloatPair::widen(in.grad.word[i]);
    const Parts<FloatPair> parts = swiglu<config::backward>(gate, sigmoid(gate), up, grad);
#pragma unroll
    for (int p = 0; p < kParts; ++p) out.part[p].word[i] = parts.value[p].round_to_bf16();
  }
  return out;
}

template <Fit kFit>
class Cta {
 public:
  CAKE_DEVICE explicit Cta(const Args& args) : args_(args) {}

  CAKE_DEVICE void run() const {
    const u32 chunk = threadIdx.x % kThreadsAcross, first_row = threadIdx.x / kThreadsAcross;
    Inputs inputs[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      inputs[i] = load(first_row + i * kThreadsDown, chunk * kChunkCols);
    }

    // This runs while the loads are in flight. Whole tiles have no padding, but without the branch
    // ptxas would delay later passes' loads to save registers.
    if ((kEdges || kPasses > 1) && has_padding(kForm, args_)) zero_scale_padding();

#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const u32 row = first_row + i * kThreadsDown;
      const Results results = activate(inputs[i]);
#pragma unroll
      for (int p = 0; p < kParts; ++p) {
        if constexpr (config::colwise) transposer(p).put(row, chunk, results.part[p]);
        if constexpr (config::rowwise) {
          row_writer(p).write(row, chunk * kChunkCols, mxfp8::quantize<kArch>(results.part[p]));
        }
      }
    }
    if constexpr (config::colwise) quantize_columns();
    if constexpr (config::gather_scales) flush_scales();
  }

 private:
  static constexpr bool kEdges = kFit != Fit::kWhole;
  static constexpr int kFar = 1 << 30;  // a distance to an edge that lets the checks fold away
  using Memory = GlobalMemory<kFit>;
  using Columns = Transposer<kRows, kCols, kColumnRun>;
  using RowWriter = mxfp8::TileWriter<Memory, kRows, kCols, config::gather_scales>;
  using ColumnWriter = mxfp8::TileWriter<Memory, kCols, kRows, config::gather_scales>;

  // Threads past an edge read the last row or chunk again. A repeat changes no block's maximum.
  CAKE_DEVICE Inputs load(u32 row, u32 col) const {
    row = kEdges ? lesser(top_ + row, args_.rows - 1) : top_ + row;
    col = kEdges ? lesser(left_ + col, args_.cols - kChunkCols) : left_ + col;
    const u16* const gate = args_.gated.at(row, col);
    return {read(gate), read(gate + args_.cols),
            config::backward ? read(args_.grad.at(row, col)) : Chunk{}};
  }

  // Evict-first lines leave the L2 to the outputs, which then need not reach memory during the
  // call. But an L2 full of dirty lines slows the stream, so only the input's end is marked.
  CAKE_DEVICE Chunk read(const u16* values) const {
    constexpr u64 kBytes = u64(config::evict_first_mib) << 20;
    if constexpr (kBytes == 0) {
      return Memory::template load<kChunkWords>(values);
    } else {
      constexpr u64 kElements = kBytes / sizeof(u16) / (config::backward ? 3 : 2);
      const bool near_end = u64(args_.rows - top_) * args_.cols <= kElements;
      return Memory::template load<kChunkWords>(values, ptx::evict_first_if(near_end));
    }
  }

  CAKE_DEVICE void zero_scale_padding() const {
    const u64 worker = Grid::cta(kFit) * kThreads + threadIdx.x, workers = Grid::ctas() * kThreads;
    if (config::rowwise) row_scales().zero_padding(worker, workers, Memory::zero_word);
    if (config::colwise) col_scales().zero_padding(worker, workers, Memory::zero_word);
  }

  // A warp works down a chunk before it moves across, so that its stores complete whole lines.
  CAKE_DEVICE void quantize_columns() const {
    constexpr int kStrips = ceil_div(kRows, Columns::kStripRows);
    constexpr int kStripsPerWarp = kPasses * kParts * 8 / kColumnRun;
    const u32 warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kStripsPerWarp; ++i) {
      const u32 strip = warp * kStripsPerWarp + i, row = strip % kStrips * Columns::kStripRows;
      const u32 chunk = strip / kStrips % Columns::kChunks;
      const u32 part = strip / kStrips / Columns::kChunks % kParts;
      col_writer(part).write(8 * chunk + lane / 4, row + lane % 4 * kColumnRun,
                             mxfp8::quantize<kArch>(transposer(part).take(row, chunk)));
    }
  }

  CAKE_DEVICE void flush_scales() const {
    __syncthreads();
#pragma unroll
    for (int p = 0; p < kParts; ++p) {
      if constexpr (config::rowwise) row_writer(p).template flush_scales<kThreads>();
      if constexpr (config::colwise) col_writer(p).template flush_scales<kThreads>();
    }
  }

  static CAKE_DEVICE Columns transposer(u32 part) {
    extern __shared__ Words<4> tiles[];
    return {tiles + part * kRows * Columns::kChunks};
  }

  CAKE_DEVICE RowWriter row_writer(u32 part) const {
    __shared__ u8 gathered[kParts][RowWriter::kScales];
    const u32 left = part * args_.cols + left_;
    return {args_.rowwise.codes, row_scales(), width_,        top_, left,
            live_rows_,          live_cols_,   gathered[part]};
  }

  CAKE_DEVICE ColumnWriter col_writer(u32 part) const {
    __shared__ u8 gathered[kParts][ColumnWriter::kScales];
    const u32 left = part * args_.cols + left_;
    return {args_.colwise.codes, col_scales(), args_.rows,    left, top_,
            live_cols_,          live_rows_,   gathered[part]};
  }

  CAKE_DEVICE mxfp8::SwizzledScales row_scales() const {
    return {args_.rowwise.scales, args_.rows, width_};
  }
  CAKE_DEVICE mxfp8::SwizzledScales col_scales() const {
    return {args_.colwise.scales, width_, args_.rows};
  }

  const Args& args_;
  const u32 width_ = kParts * args_.cols;
  const u32 top_ = Grid::tile_row(kFit, config::band_tiles) * kRows;
  const u32 left_ = Grid::tile_col(config::band_tiles) * kCols;
  const int live_rows_ = kEdges ? args_.rows - top_ : kFar;
  const int live_cols_ = kEdges ? args_.cols - left_ : kFar;
};

extern "C" __global__ void __launch_bounds__(kThreads) gated_act_mxfp8_whole(const Args args) {
  Cta<Fit::kWhole>(args).run();
}

extern "C" __global__ void __launch_bounds__(kThreads) gated_act_mxfp8_aligned(const Args args) {
  Cta<Fit::kAligned>(args).run();
}

extern "C" __global__ void __launch_bounds__(kThreads) gated_act_mxfp8_any(const Args args) {
  Cta<Fit::kAny>(args).run();
}

}  // namespace cake::gated_act

template __global__ void
cake::declare_block<cake::gated_act::kBlock.threads, cake::gated_act::kBlock.shared_bytes>();
