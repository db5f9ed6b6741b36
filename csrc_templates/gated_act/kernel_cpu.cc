// Fused SwiGLU + MXFP8 quantization on the CPU. The inner loops are written for the vectorizer.
#include <math.h>
#include <string.h>

#include "common/cpu_parallel.h"
#include "common/mxfp8.h"
#include "config.h"
#include "gated_act/problem.h"
#include "gated_act/swiglu.h"

namespace cake::gated_act {
namespace {

using mxfp8::kBlock;

constexpr int kParts = Form{config::backward, config::rowwise, config::colwise}.parts();
constexpr int kRows = config::tile_rows, kCols = config::tile_cols, kSize = kRows * kCols;
constexpr u16 kInfinity = 0x7F80, kNan = 0x7FFF;
constexpr i64 kElementsWorthThreads = 1 << 15;
static_assert(is_power_of_two(kRows) && kRows % kBlock == 0 && kCols % kBlock == 0);

CAKE_INLINE float widen(u16 bf16) { return float_from(u32(bf16) << 16); }

// Arithmetic on BF16 inputs yields only NaNs whose low half is zero, so they need no case here.
CAKE_INLINE u16 round_to_bf16(float x) {
  return (bits_of(x) + 0x7FFF + (bits_of(x) >> 16 & 1)) >> 16;
}

// A gate has 65,536 values, and a look-up is far quicker than a correctly rounded 2^t.
struct SigmoidTable {
  float of[1 << 16];

  SigmoidTable() {
    const IeeeArithmetic ieee;
    for (u32 gate = 0; gate < 1 << 16; ++gate) {
      of[gate] = 1.0f / (1.0f + float(exp2(double(widen(gate) * kMinusLog2E))));
    }
  }
};
const SigmoidTable sigmoid;

// Computes `count` results of one row into each part of a tile.
void activate(const Args& args, i64 row, i64 col, int count, u16* __restrict out) {
  const u16 *gate = args.gated.at(row, col), *up = gate + args.cols;
  const u16* grad = config::backward ? args.grad.at(row, col) : up;
  float s[kCols];
#pragma GCC unroll 8
  for (int i = 0; i < count; ++i) s[i] = sigmoid.of[gate[i]];
  for (int i = 0; i < count; ++i) {
    const Parts<float> parts =
        swiglu<config::backward>(widen(gate[i]), s[i], widen(up[i]), widen(grad[i]));
    for (int part = 0; part < kParts; ++part) {
      out[part * kSize + i] = round_to_bf16(parts.value[part]);
    }
  }
}

// Writes one block's codes and returns its scale.
CAKE_INLINE u8 quantize_block(const u16* __restrict values, u8* __restrict codes) {
  short amax = mxfp8::kLeastAmax;
#pragma omp simd reduction(max : amax)
  for (int i = 0; i < kBlock; ++i) amax = greater<short>(amax, values[i] & 0x7FFF);
  const u16 inverse = amax < kInfinity ? mxfp8::inverse_scales(amax) : kNan;
#pragma omp simd
  for (int i = 0; i < kBlock; ++i) codes[i] = mxfp8::encode(widen(values[i]) * widen(inverse));
  return mxfp8::scale_byte(inverse);
}

// Quantizes `count` values, padded to whole blocks, that start at (row, col) of a side.
void quantize_run(const u16* values, int count, u8* codes, i64 width,
                  const mxfp8::SwizzledScales& scales, i64 row, i64 col) {
  codes += row * width + col;
  for (int i = 0; i < count; i += kBlock) {
    u8 partial[kBlock];
    const bool whole = count - i >= kBlock;
    *scales.at(row, (col + i) / kBlock) = quantize_block(values + i, whole ? codes + i : partial);
    if (!whole) memcpy(codes + i, partial, count - i);
  }
}

void riffle(const u16* __restrict from, u16* __restrict to) {
  for (int i = 0; i < kSize / 2; ++i) {
    to[2 * i] = from[i];
    to[2 * i + 1] = from[kSize / 2 + i];
  }
}

// Each riffle moves one bit of the row index to the low end of the address. Returns the buffer
// that ends up with the transpose.
const u16* transpose(u16* tile, u16* spare) {
  for (int rows = kRows; rows > 1; rows /= 2) {
    riffle(tile, spare);
    u16* const result = spare;
    spare = tile;
    tile = result;
  }
  return tile;
}

struct Outputs {
  i64 width;
  mxfp8::SwizzledScales row_scales, col_scales;
};

void run_tile(const Args& args, const Outputs& out, i64 top, i64 left) {
  const int rows = lesser<i64>(kRows, args.rows - top), cols = lesser<i64>(kCols, args.cols - left);
  alignas(64) u16 tile[kParts * kSize], spare[kSize];
  if (config::colwise && rows * cols < kSize) memset(tile, 0, sizeof tile);

  for (int r = 0; r < rows; ++r) {
    u16* const values = config::colwise ? tile + r * kCols : tile;
    activate(args, top + r, left, cols, values);
    for (int part = 0; config::rowwise && part < kParts; ++part) {
      quantize_run(values + part * kSize, cols, args.rowwise.codes, out.width, out.row_scales,
                   top + r, part * args.cols + left);
    }
  }
  for (int part = 0; config::colwise && part < kParts; ++part) {
    const u16* const columns = transpose(tile + part * kSize, spare);
    for (int c = 0; c < cols; ++c) {
      quantize_run(columns + c * kRows, rows, args.colwise.codes, args.rows, out.col_scales,
                   part * args.cols + left + c, top);
    }
  }
}

}  // namespace

extern "C" __attribute__((visibility("default"))) void gated_act_mxfp8(const Args& args,
                                                                       bool may_use_threads) {
  const u32 width = kParts * args.cols;
  const Outputs out{
      width, {args.rowwise.scales, args.rows, width}, {args.colwise.scales, width, args.rows}};
  const auto zero_word = [](u8* word) { memset(word, 0, 4); };
  if (config::rowwise) out.row_scales.zero_padding(0, 1, zero_word);
  if (config::colwise) out.col_scales.zero_padding(0, 1, zero_word);

  const i64 across = ceil_div(args.cols, kCols), down = ceil_div(args.rows, kRows);
  const bool use_threads = may_use_threads && i64(args.rows) * args.cols >= kElementsWorthThreads;
  parallel_for(down * across, use_threads,
               [&](i64 i) { run_tile(args, out, i / across * kRows, i % across * kCols); });
}

}  // namespace cake::gated_act
