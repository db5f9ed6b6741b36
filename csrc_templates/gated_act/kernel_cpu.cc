// The family on the CPU, with one tile a task. The inner loops are written for the vectorizer.
#include <string.h>

#include "common/cpu_parallel.h"
#include "common/formats/encoders_cpu.h"
#include "gated_act/source_cpu.h"

namespace cake::gated_act {
namespace {

using Encoder = CpuEncoder<kFormat, kDtype>;

constexpr int kRows = config::tile_rows, kSize = kRows * kCols;
constexpr int kRowsAhead = 2, kRunCols = 256;
constexpr bool kStaged = config::colwise || kFormat.scope == Scope::kSquare;
static_assert(is_power_of_two(kRows) && kCols % kBlock == 0 && (!kStaged || kRows % kBlock == 0));

// Tiles are not on the stack, of which a thread may have only 128 KiB.
constexpr int kPitch = kStaged                        ? kSize
                       : kFormat.scope == Scope::kRow ? kSize + kCols
                                                      : kCols;  // of parts
alignas(64) thread_local Element tile_buffer[kOutputs * kPitch];

// Hides where the address came from, or the compiler calls the loader for it again in every block.
CAKE_INLINE Element* own_tile() {
  Element* tile = tile_buffer;
  asm("" : "+r"(tile));
  return tile;
}

bool is_live(const Args& args, u32 matrix, u32 row) {
  return !config::skip_padding || args.experts.is_live(matrix, row);
}

// Columns are quantized a strip at a time, so that its transpose stays in the first cache.
constexpr int kStripCols = 32;
using Strip = Element[kStripCols][kRows];

// Eight rows are interleaved in registers, and each column's eight then move together.
CAKE_INLINE void transpose(const Element* __restrict tile, Strip& strip) {
  for (int r = 0; r < kRows; r += 8) {
    Element eights[kStripCols][8];
    for (int c = 0; c < kStripCols; ++c) {
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) eights[c][i] = tile[(r + i) * kCols + c];
    }
    for (int c = 0; c < kStripCols; ++c) memcpy(&strip[c][r], eights[c], sizeof eights[c]);
  }
}

CAKE_INLINE void find_column_maxima(const Element* block, Encoder::Magnitude* __restrict maxima) {
  for (int r = 0; r < kBlock; ++r) {
#pragma omp simd
    for (int c = 0; c < kStripCols; ++c)
      maxima[c] = max(maxima[c], Encoder::magnitude(block[r * kCols + c]));
  }
}

class TileTask {
 public:
  TileTask(const Args& args, u32 matrix, u32 top, u32 left)
      : args_(args), matrix_(matrix), top_(top), left_(left) {}

  void run() {
    if (kStaged && rows_ * cols_ < kSize) memset(tile_, 0, sizeof tile_buffer);
    for (int r = 0; r < rows_; ++r) {
      live_[r] = is_live(args_, matrix_, top_ + r);
      compute_row(r);
      for (int part = 0; kFormat.scope != Scope::kSquare && part < kOutputs; ++part)
        write_row(part, r);
    }
    for (int part = 0; kStaged && part < kParts; ++part) {
      if constexpr (kFormat.scope == Scope::kSquare) {
        find_square_maxima(part);
        for (int r = 0; r < rows_; ++r) write_row(part, r);
      }
      for (int c = 0; config::colwise && c < cols_; c += kStripCols) write_columns(part, c);
    }
  }

 private:
  Element* values(int part, int row) { return tile_ + part * kPitch + (kStaged ? row * kCols : 0); }

  // In short runs, so that the prefetches are spread among the arithmetic.
  void compute_row(int r) {
    const u32 row = first_row_ + top_ + r;
    for (int c = 0; c < cols_; c += kRunCols) {
      const int count = min(kRunCols, cols_ - c);
      if (r + kRowsAhead < rows_) prefetch_inputs(args_, row + kRowsAhead, left_ + c, count);
      compute(args_, live_[r], row, left_ + c, count, values(0, r) + c, kPitch);
    }
  }

  void write_row(int part, int r) {
    if constexpr (config::rowwise) {
      const u32 row = first_row_ + top_ + r, left = part * args_.cols + left_;
      const bool written = !kLeavesPadding || live_[r];
      if constexpr (!kFormat.quantizes()) {
        u8* const to = result_at(args_, part, row, left_);
        if (written) memcpy(to, values(part, r), cols_ * sizeof(Element));
      } else {
        u8* const codes =
            args_.rowwise.codes + bytes_of_codes(kFormat, u64(row) * args_.width(kForm) + left);
        if constexpr (kFormat.scope == Scope::kTensor) {
          if (written) Encoder(given_scale_).write(values(part, r), cols_, codes);
        } else {
          quantize_row(values(part, r), r, left, written ? codes : nullptr);
        }
      }
    }
  }

  void quantize_row(const Element* run, int r, u32 left, u8* codes) const {
    const Scales scales = row_scales(args_, args_.layout, matrix_);
    const bool live = kFormat.scope == Scope::kSquare ? any_live(r / kBlock * kBlock) : live_[r];
    const int blocks = ceil_div(cols_, kBlock);
    Element maxima[kCols / kBlock];
    Encoder encoders[kCols / kBlock];
    for (int b = 0; b < blocks; ++b) maxima[b] = maximum(run + b * kBlock, r, b * kBlock);
    for (int b = 0; b < blocks; ++b) encoders[b] = Encoder(maxima[b], args_.rule, given_scale_);
    const u32 row = scale_row(top_ + r);
    for (int b = 0; b < blocks; ++b)
      scales.put(row, left / kBlock + b, live ? encoders[b].scale() : 0, kStore);
    if (codes) Encoder::write_blocks(encoders, run, cols_, codes);
  }

  void write_columns(int part, int first) {
    if constexpr (config::colwise) {
      const Element* const tile = values(part, 0) + first;
      const u32 left = part * args_.cols + left_ + first, top = top_;
      const int cols = min(kStripCols, cols_ - first);
      u8* const codes = column_codes(left);
      const u64 pitch = bytes_of_codes(kFormat, args_.padded_rows);
      for (int c = 0; c < cols; ++c) prefetch(codes + c * pitch, bytes_of_codes(kFormat, kRows));

      const Scales scales = col_scales(args_, args_.layout, matrix_);
      Encoder encoders[kStripCols][kRows / kBlock];
      for (int r = 0; r < padded_rows_; r += kBlock) {
        Encoder::Magnitude maxima[kStripCols]{};
        if constexpr (kFormat.scope == Scope::kSquare) {
          for (auto& amax : maxima) amax = squares_[r / kBlock][first / kBlock];
        } else {
          find_column_maxima(tile + r * kCols, maxima);
        }
        for (int c = 0; c < kStripCols; ++c)
          encoders[c][r / kBlock] = Encoder(maxima[c], args_.rule);
        const bool live = any_live(r);
        for (int c = 0; c < cols; ++c) {
          const u32 scale = live ? encoders[c][r / kBlock].scale() : 0;
          scales.put(scale_row(left + c), (top + r) / kBlock, scale, kStore);
        }
      }

      alignas(64) Strip strip;
      transpose(tile, strip);
      for (int c = 0; c < cols; ++c) write_column(encoders[c], strip[c], codes + c * pitch);
    }
  }

  CAKE_INLINE void write_column(const Encoder* encoders, const Element* run, u8* codes) const {
    u8 with_padding[kRows];
    Encoder::write_blocks(encoders, run, padded_rows_, kLeavesPadding ? with_padding : codes);
    for (int r = 0; kLeavesPadding && r < padded_rows_; ++r) {
      const int byte = bytes_of_codes(kFormat, r);
      if (live_[r] || r >= rows_) codes[byte] = with_padding[byte];
    }
  }

  CAKE_INLINE u8* column_codes(u32 col) const {
    return col_codes(args_, matrix_) + bytes_of_codes(kFormat, u64(col) * args_.padded_rows + top_);
  }

  void find_square_maxima(int part) {
    memset(squares_, 0, sizeof squares_);
    for (int r = 0; r < rows_; ++r) {
      for (int c = 0; c < cols_; c += kBlock) {
        Element& amax = squares_[r / kBlock][c / kBlock];
        amax = max(amax, Encoder::maximum(values(part, r) + c, kBlock));
      }
    }
  }

  // Of the block that starts at `run`, which is at (r, c) of the tile.
  CAKE_INLINE Element maximum(const Element* run, int r, int c) const {
    if (kFormat.scope == Scope::kSquare) return squares_[r / kBlock][c / kBlock];
    return Encoder::maximum(run, kBlock);
  }

  static u32 scale_row(u32 row) { return kFormat.scope == Scope::kSquare ? row / kBlock : row; }

  bool any_live(int first) const {
    return !config::skip_padding || memchr(live_ + first, true, kBlock);
  }

  const Args& args_;
  const u32 matrix_, top_, left_, first_row_ = matrix_ * args_.rows;
  const int rows_ = min<i64>(kRows, max<i64>(i64(args_.rows) - top_, 0));
  const int padded_rows_ = min<u32>(kRows, args_.height(kForm) - top_);
  const int cols_ = min<u32>(kCols, args_.cols - left_);
  const float given_scale_ = given_scale(args_, matrix_);
  bool live_[kRows]{};
  Element squares_[ceil_div(kRows, 128)][ceil_div(kCols, 128)];
  Element* const tile_ = own_tile();
};

// fp8_row. The first kSize columns wait for the row's maximum, and the rest are computed twice.
void quantize_whole_row(const Args& args, u32 row) {
  const bool live = is_live(args, row / args.rows, row % args.rows);
  const u32 cols = kLeavesPadding && !live ? 0 : args.cols;
  Element* const kept = own_tile();
  const auto place = [&](u32 col) { return kept + min<u32>(col, kSize); };
  const auto count = [&](u32 col) { return int(min<u32>(kCols, cols - col)); };

  Element amax = 0;
  for (u32 col = 0; col < cols; col += kCols) {
    compute(args, live, row, col, count(col), place(col), kPitch);
    for (int part = 0; part < kParts; ++part) {
      amax = max(amax, Encoder::maximum(place(col) + part * kPitch, count(col)));
    }
  }
  const Encoder encoder(amax, args.rule);
  kStore(args.rowwise.scales + u64(row) * sizeof(float), live ? encoder.scale() : 0);
  for (u32 col = 0; col < cols; col += kCols) {
    if (col >= kSize) compute(args, live, row, col, count(col), place(col), kPitch);
    for (int part = 0; part < kParts; ++part) {
      u8* const codes = args.rowwise.codes + (u64(row) * args.width(kForm) + part * cols + col);
      encoder.write(place(col) + part * kPitch, count(col), codes);
    }
  }
}

// The scales that belong to no tile.
void write_other_scales(const Args& args, u32 matrix) {
  const auto zero_padding = [](const Scales& scales) {
    if (scales.has_padding()) scales.zero_padding(0, 1, [](u8* word) { kStore(word, 0); });
  };
  if (config::rowwise) zero_padding(row_scales(args, args.layout, matrix));
  if (config::colwise) zero_padding(col_scales(args, args.layout, matrix));
  if (kFormat.scope == Scope::kTensor) {
    kStore(row_scales(args, args.layout, matrix).data, given_scale(args, matrix));
  }
}

}  // namespace

CAKE_CPU_KERNEL(const Args& args, bool may_use_threads) {
  const i64 matrices = args.matrices(kForm), rows = matrices * args.rows;
  const bool use_threads = may_use_threads && rows * args.cols >= kLeastParallelElements;
  if constexpr (kFormat.scope == Scope::kRow) {
    parallel_for(rows, use_threads, [&](i64 row) { quantize_whole_row(args, row); });
  } else {
    for (u32 i = 0; kForm.quantizes() && i < matrices; ++i) write_other_scales(args, i);
    const i64 across = ceil_div(args.cols, kCols), down = ceil_div(args.height(kForm), kRows);
    parallel_for(matrices * down * across, use_threads, [&](i64 i) {
      TileTask(args, i / across / down, i / across % down * kRows, i % across * kCols).run();
    });
  }
  if (kForm.sums_rows() && args.row_weights_grad) {
    parallel_for(rows, use_threads, [&](i64 row) {
      const u32 count = args.sums_per_row();
      args.row_weights_grad[row] = sum_pairwise(args.workspace + row * count, count) + 0.0f;
    });
  }
}

}  // namespace cake::gated_act
