// The kernel of every format but fp8_row, with one tile a CTA.
#pragma once

#include "common/formats/tile_writer.cuh"
#include "common/transposer.cuh"
#include "common/unaligned_lines.cuh"
#include "gated_act/geometry.h"
#include "gated_act/live_rows.cuh"
#include "gated_act/source.cuh"

namespace cake::gated_act {

constexpr Tile kTile{config::tile_rows,       config::tile_cols, config::rows_per_thread,
                     config::cols_per_thread, config::batches,   config::band_tiles};
static_assert(kTile.broken_rule(kForm) == nullptr, "impossible tile: see Tile::broken_rule");
constexpr BlockShape kBlockShape = kTile.block(kForm);

template <Fit kFit>
class TileCta {
 public:
  CAKE_DEVICE explicit TileCta(const Args& args) : args_(args) {}

  CAKE_DEVICE void run() {
    if (config::band_tiles > 1 && padded_rows_left_ <= 0) return;  // the last band is short
    if constexpr (config::skip_padding) {
      any_live_ = Live::template find<kThreads>(args_, matrix_, top_);
      const bool has_added_rows = padded_rows_left_ > rows_left_ && rows_left_ < kRows;
      if (kLeavesPadding && !any_live_ && !has_added_rows) return zero_scales();
    }
#pragma unroll 1
    for (u32 batch = 0; batch < config::batches; ++batch) run_batch(batch);
    if constexpr (kStaged) {
      __syncthreads();
      const bool realigns = kMayRealign && !has_aligned_columns(args_);
      if constexpr (kFormat.scope == Scope::kSquare) {
        realigns ? quantize_squares<kMayRealign>() : quantize_squares<false>();
      } else {
        realigns ? quantize_columns<kMayRealign>() : quantize_columns<false>();
      }
    }
    if constexpr (kGathers) flush_scales();
  }

 private:
  static constexpr int kRows = kTile.rows, kCols = kTile.cols, kChunkCols = kTile.cols_per_thread;
  static constexpr int kPasses = kTile.rows_per_thread, kThreads = kBlockShape.threads;
  static constexpr int kThreadsAcross = kTile.threads_across(), kThreadsDown = kTile.threads_down();
  static constexpr bool kEdges = kFit != Fit::kWhole, kStaged = Tile::is_staged(kForm);
  static constexpr bool kEvensBands = kEdges && config::band_tiles > 1;
  static constexpr bool kMayRealign = config::colwise && kFit == Fit::kAligned && !kFormat.is_fp4();
  static constexpr bool kLineBlocks = kFormat.scope == Scope::kBlock;
  static constexpr bool kGathers = config::gather_scales && kLineBlocks;
  // Where no result depends on its neighbours, an unaligned thread need not hold neighbours.
  static constexpr bool kSpread =
      kFit == Fit::kAny && !kForm.quantizes() && !kInterleaved && !kForm.sums_rows();
  // Rows of a column that a thread takes at once: 16 where it has as many, for 16-byte stores.
  static constexpr int kColumnRun =
      kBlock > 32 || (kRows >= 64 && kParts * kRows * kCols >= 16 * kThreads) ? 16 : 8;
  static constexpr int kFar = 1 << 30;  // a distance to an edge that lets the checks fold away

  using Memory = If<kSpread, SpreadMemory<kThreadsAcross>, GlobalMemory<kFit>>;
  using Values = Source<Memory, kChunkCols>;
  using Chunk = typename Values::Chunk;
  using Live = LiveRows<kRows>;
  using Staged = Transposer<kDtype, kRows, kCols, kColumnRun>;
  using RowWriter = TileWriter<kFormat, Memory, kRows, kCols, kGathers>;
  using ColumnWriter = TileWriter<kFormat, Memory, kCols, kRows, kGathers>;

  CAKE_DEVICE void run_batch(u32 batch) const {
    const Values values(args_, args_.matrices(kForm) * args_.rows - (first_row_ + top_));
    const u32 first = batch * kPasses * kThreadsDown + threadIdx.x / kThreadsAcross;
    typename Values::Inputs inputs[kPasses]{};
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const u32 row = first + i * kThreadsDown;
      if (Live::any(row)) inputs[i] = load(values, row);
    }

    // This runs while the loads are in flight. Whole tiles, and forms with no scales, never take
    // the branch, but without it ptxas would delay later passes' loads to save registers.
    constexpr bool kMayPad = kEdges && kLineBlocks;
    if ((kMayPad || kPasses > 1) && batch == 0 && !has_simple_scales(kForm, args_)) zero_padding();

#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const u32 row = first + i * kThreadsDown;
      typename Values::Results results{};
      if (Live::any(row)) results = values.compute(inputs[i]);
      if (config::colwise && int(row) >= rows_left_) results = {};  // for `pad_to`
#pragma unroll
      for (int p = 0; p < kOutputs; ++p) {
        if constexpr (kStaged) staged(p).put(row, col_ / 8, results.part[p]);
        if constexpr (config::rowwise) write_row(p, row, results.part[p]);
      }
      if constexpr (kForm.sums_rows()) {
        values.sum_weight_grad(int(row) < rows_left_ && int(col_) < cols_left_,
                               first_row_ + top_ + row, left_ + col_, results.weight_grad);
      }
    }
  }

  // Threads past an edge read the last row or chunk again, or zeros. That changes no maximum.
  CAKE_DEVICE auto load(const Values& values, u32 row) const {
    const u32 col = left_ + col_;
    return values.load(first_row_ + (kEdges ? min(top_ + row, args_.rows - 1) : top_ + row),
                       kFit == Fit::kAligned ? min(col, args_.cols - kChunkCols) : col);
  }

  CAKE_DEVICE void write_row(int part, u32 row, Chunk chunk) const {
    if constexpr (!kFormat.quantizes()) {
      const int cols = int(row) < rows_left_ && is_written(row) ? cols_left_ - int(col_) : 0;
      const int room = (kFit == Fit::kAny ? min(max(cols, 0), kCols) * sizeof(Element) : cols);
      Memory::store(result_at(args_, part, first_row_ + top_ + row, left_ + col_), chunk, room);
    } else if constexpr (kFormat.scope == Scope::kTensor) {
      const GeneralEncoder<kFormat, kDtype, kArch> encoder(given_scale_);
      write_row_codes(part, row, encoder, chunk);
      if (part == 0 && row == 0) row_writer(0).write_only_scale(encoder.scale());
    } else if constexpr (kLineBlocks) {
      auto amax = Encoder::start();
      amax.add(chunk);
      amax.template reduce_lanes<kBlock / kChunkCols>();
      const Encoder encoder(amax, args_.rule, given_scale_);
      row_writer(part).write_scale(row, col_, Live::any(row) ? encoder.scale() : 0);
      write_row_codes(part, row, encoder, chunk);
    }
  }

  template <class AnyEncoder>
  CAKE_DEVICE void write_row_codes(int part, u32 row, AnyEncoder encoder, Chunk chunk) const {
    if (is_written(row)) row_writer(part).write_codes(row, col_, encoder.codes(chunk));
  }

  // Four lanes hold a column of a strip, and a block of 128 takes two strips.
  static constexpr int kStripRows = Staged::kStripRows;
  static constexpr int kStripsPerPiece = ceil_div(kBlock, kStripRows);
  static constexpr bool kPairsStrips = kMayRealign && kColumnRun == 16 && kRows >= 128;
  using ColumnCodes = Words<bytes_of_codes(kFormat, kColumnRun) / 4>;
  struct Place {
    u32 part, row, col;
  };
  struct ColumnPiece : Place {
    Run<kDtype, kColumnRun> runs[kStripsPerPiece];
  };

  // A warp works down a chunk before it moves across, so that its stores complete whole lines.
  // It realigns as many strips together as it can, since both ends of them share a sector.
  template <bool kRealigns, class MakeEncoder>
  CAKE_DEVICE void write_columns(u32 first_part, MakeEncoder encoder_of) const {
    constexpr int kStrips =
        kRealigns || kPairsStrips ? min(kRows, 128) / kStripRows : kStripsPerPiece;
    constexpr int kDown = kRows / (kStrips * kStripRows), kWarps = kThreads / kWarpSize;
    constexpr int kUnits = (kLineBlocks ? kParts : 1) * Staged::kChunks * kDown;
    constexpr int kUnitsPerWarp = ceil_div(kUnits, kWarps);
    const u32 warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    if (kUnits < kWarps && warp >= kUnits) return;
#pragma unroll(kRealigns ? 1 : min(kUnitsPerWarp, 4 / kStrips))
    for (int i = 0; i < kUnitsPerWarp; ++i) {
      const u32 unit = warp * kUnitsPerWarp + i, top = unit % kDown * kStrips * kStripRows;
      const u32 chunk = unit / kDown % Staged::kChunks;
      const Place place{first_part + unit / kDown / Staged::kChunks % kParts,
                        top + lane % 4 * kColumnRun, 8 * chunk + lane / 4};
      ColumnCodes codes[kStrips];
#pragma unroll
      for (int first = 0; first < kStrips; first += kStripsPerPiece) {
        ColumnPiece piece{{place.part, place.row + first * kStripRows, place.col}};
#pragma unroll
        for (int s = 0; s < kStripsPerPiece; ++s) {
          piece.runs[s] = staged(place.part).take(top + (first + s) * kStripRows, chunk);
        }
        const Encoder encoder = encoder_of(piece);
#pragma unroll
        for (int s = 0; s < kStripsPerPiece; ++s) codes[first + s] = encoder.codes(piece.runs[s]);
      }
      if constexpr (kRealigns) {
        write_unaligned_column_codes<min(kWarps, kUnits)>(place, top, codes);
      } else {
        write_column_codes(place, codes);
      }
    }
  }

  template <bool kRealigns>
  CAKE_DEVICE void quantize_columns() const {
    write_columns<kRealigns>(0, [&](const ColumnPiece& piece) {
      auto amax = Encoder::start();
#pragma unroll
      for (const auto& run : piece.runs) amax.add(run);
      amax.template reduce_lanes<min(kBlock / kColumnRun, 4)>();
      const Encoder encoder(amax, args_.rule);
      const bool live = Live::template any<kBlock>(piece.row / kBlock * kBlock);
      col_writer(piece.part).write_scale(piece.col, piece.row, live ? encoder.scale() : 0);
      return encoder;
    });
  }

  // Where a column starts in the middle of a sector, its first lane stores its two runs in the
  // other order. That completes the sector between the strips in one store.
  template <int kStrips>
  CAKE_DEVICE void write_column_codes(Place place, const ColumnCodes (&codes)[kStrips]) const {
    const ColumnWriter writer = col_writer(place.part);
    const bool swaps =
        kPairsStrips && threadIdx.x % 4 == 0 && u64(writer.at(place.col, place.row)) % 32 != 0;
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      const u32 row = place.row + (s ^ swaps) * kStripRows;
      ColumnCodes run;
#pragma unroll
      for (int i = 0; i < sizeof run / 4; ++i)
        run.word[i] = swaps ? codes[kStrips - 1 - s].word[i] : codes[s].word[i];
      const u32 written = written_rows(row);
      if (!kLeavesPadding || written == (1u << kColumnRun) - 1) {
        writer.write_codes(place.col, row, run);
      } else if (int(place.col) < cols_left_) {
        Memory::store_some(writer.at(place.col, row), run, bytes_with(written));
      }
    }
  }

  // A warp's eight columns are all inside the matrix, or all outside.
  template <int kWarps, int kStrips>
  CAKE_DEVICE void write_unaligned_column_codes(Place place, u32 top,
                                                const ColumnCodes (&codes)[kStrips]) const {
    if (int(place.col) >= cols_left_) return;
    const ColumnWriter writer = col_writer(place.part);
    if (!kLeavesPadding || Live::template all<kStrips * kStripRows>(top)) {
      u8* const first = writer.at(place.col / 8 * 8, top);
      store_unaligned_lines<kWarps>(first, args_.rows, rows_left_ - int(top), codes);
    } else {
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
        const int row = place.row + s * kStripRows;
        store_some_bytes(writer.at(place.col, row), codes[s], written_rows(row));
      }
    }
  }

  // Each part of the tile is one block, and both sides have its scale.
  template <bool kRealigns>
  CAKE_DEVICE void quantize_squares() const {
    __shared__ u32 maxima[kParts][kWarpSize];
    const u32 first = threadIdx.x / kThreadsAcross;
#pragma unroll 1
    for (int p = 0; p < kParts; ++p) {
      auto amax = Encoder::start();
      for (u32 row = first; row < kRows; row += kThreadsDown)
        amax.add(staged(p).get(row, col_ / 8));
      amax.template reduce_row<Cta<>>(maxima[p]);
      const Encoder encoder(amax, args_.rule);
      if constexpr (config::rowwise) {
        row_writer(p).write_only_scale(any_live_ ? encoder.scale() : 0);
        for (u32 row = first; row < kRows; row += kThreadsDown) {
          write_row_codes(p, row, encoder, staged(p).get(row, col_ / 8));
        }
      }
      if constexpr (config::colwise) {
        col_writer(p).write_only_scale(any_live_ ? encoder.scale() : 0);
        write_columns<kRealigns>(p, [&](const ColumnPiece&) { return encoder; });
      }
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

  // All that a tile of padding rows does.
  CAKE_DEVICE void zero_scales() const {
    if constexpr (kFormat.scope == Scope::kTensor) {
      row_writer(0).write_only_scale(bits_of(given_scale_));
    } else if constexpr (kForm.quantizes()) {
      if (kEdges && !has_simple_scales(kForm, args_)) zero_padding();
      if constexpr (config::rowwise) row_writer(0).template zero_scales<kThreads>();
      if constexpr (config::colwise) col_writer(0).template zero_scales<kThreads>();
    }
  }

  // The CTAs of a matrix share the padding of its scales.
  CAKE_DEVICE void zero_padding() const {
    if (rows_left_ <= 0) return;
    const u32 across = in_bands(gridDim.x);
    const u64 worker = (u64(top_ / kRows) * across + left_ / kCols) * kThreads + threadIdx.x;
    const u64 workers = u64(ceil_div(args_.rows, kRows)) * across * kThreads;
    const auto zero = [&](const Scales& scales) {
      if (scales.has_padding()) scales.zero_padding(worker, workers, GlobalMemory<kFit>::zero_word);
    };
    if (config::rowwise) zero(row_scales(args_, args_.layout, matrix_));
    if (config::colwise) zero(col_scales(args_, args_.layout, matrix_));
  }

  static CAKE_DEVICE bool is_written(u32 row) { return !kLeavesPadding || Live::any(row); }

  // A bit for each row of the column's run that starts at `first`.
  static CAKE_DEVICE u32 rows_before(int end, int first) {
    return (1u << min(max(end - first, 0), kColumnRun)) - 1;
  }
  CAKE_DEVICE u32 written_rows(int first) const {
    const u32 added = rows_before(padded_rows_left_, first) & ~rows_before(rows_left_, first);
    return Live::template mask<kColumnRun>(first) | added;
  }

  // A byte of FP4 is written if either of its rows is.
  static CAKE_DEVICE u32 bytes_with(u32 rows) {
    if (!kFormat.is_fp4()) return rows;
    u32 bytes = 0;
#pragma unroll
    for (int i = 0; i < kColumnRun / 2; ++i) bytes |= (rows >> 2 * i & 3 ? 1 : 0) << i;
    return bytes;
  }

  static CAKE_DEVICE Staged staged(u32 part) {
    extern __shared__ Words<4> tiles[];
    return {tiles + part * Staged::kSize};
  }

  CAKE_DEVICE RowWriter row_writer(u32 part) const {
    __shared__ typename RowWriter::Stored gathered[kParts][RowWriter::kGathered];
    u8* const codes = row_codes(args_, matrix_);
    const Scales scales = row_scales(args_, layout(), matrix_);
    return {codes, scales, width_, top_, left_of(part), rows_left_, cols_left_, gathered[part]};
  }

  CAKE_DEVICE ColumnWriter col_writer(u32 part) const {
    __shared__ typename ColumnWriter::Stored gathered[kParts][ColumnWriter::kGathered];
    u8* const codes = col_codes(args_, matrix_);
    const Scales scales = col_scales(args_, layout(), matrix_);
    return {codes, scales,     args_.padded_rows, left_of(part),
            top_,  cols_left_, padded_rows_left_, gathered[part]};
  }

  CAKE_DEVICE u32 in_bands(u32 tiles) const {
    return kEvensBands ? args_.per_band.divide(tiles) : tiles / config::band_tiles;
  }

  CAKE_DEVICE u32 left_of(u32 part) const { return part * args_.cols + left_; }

  // Says what it can at compile time: see has_simple_scales.
  CAKE_DEVICE Layout layout() const {
    if (kFormat.has_byte_scales() && !kEdges) return Layout::kSwizzled;
    if (!kEdges || !kLineBlocks) __builtin_assume(args_.layout != Layout::kPacked);
    return args_.layout;
  }

  const Args& args_;
  const u32 width_ = args_.width(kForm);
  const u32 band_ = kEvensBands ? args_.band : config::band_tiles;
  const u32 tile_col_ = in_bands(blockIdx.x);
  const u32 tile_row_ = Grid::band_index(kFit) * band_ + (blockIdx.x - tile_col_ * band_);
  const u32 tiles_down_ = ceil_div(args_.height(kForm), kRows);  // of one matrix
  const u32 matrix_ =
      config::skip_padding ? min(tile_row_ / tiles_down_, args_.matrices(kForm) - 1) : 0;
  const u32 first_row_ = matrix_ * args_.rows;
  const u32 top_ = (tile_row_ - matrix_ * tiles_down_) * kRows;
  const u32 left_ = tile_col_ * kCols;
  const u32 col_ = threadIdx.x % kThreadsAcross * (kSpread ? 1 : kChunkCols);
  const int rows_left_ = kEdges ? args_.rows - top_ : kFar;
  const int padded_rows_left_ = kEdges ? args_.height(kForm) - top_ : kFar;
  const int cols_left_ = kEdges ? args_.cols - left_ : kFar;
  const float given_scale_ = given_scale(args_, matrix_);
  bool any_live_ = true;
};

}  // namespace cake::gated_act
