// The rotation of one lane's run of columns, in any head of one token.
#pragma once

#include "common/global_memory.cuh"
#include "rope/configured.h"

namespace cake::rope {

constexpr int kRunCols = config::cols_per_thread, kPairs = kRunCols / 2;
using Chunk = Run<kDtype, kRunCols>;
using Floats = Run<Dtype::kFp32, kRunCols>;

// A run lies within one half, or outside the rotated columns. The whole warp must call `apply`.
template <int kCols>
class Rotation {
 public:
  Rotation() = default;
  CAKE_DEVICE Rotation(AngleRows rows, u32 pairs, u32 col)
      : is_second_(!config::interleaved && col >= pairs),
        is_rotated_(col < 2 * pairs),
        exists_(rows.exist),
        partner_(is_second_ ? col - pairs : col + pairs) {
    const u32 first_pair = config::interleaved ? col / 2 : min(col, partner_);
    const u32 cos_at = config::per_column ? col : first_pair;
    const bool takes_partners = config::per_column && config::backward && !config::interleaved;
    cos_ = load(rows.cos + cos_at), sin_ = load(rows.sin + (takes_partners ? partner_ : cos_at));
  }

  // That of the run in the second half, where the two have the same angles.
  CAKE_DEVICE Rotation of_partner() const {
    Rotation second = *this;
    second.is_second_ = true;
    return second;
  }

  // Columns 2i and 2i + 1 of a rotated run. `other` is the run that it pairs with.
  CAKE_DEVICE FloatPair pair(int i, const Run<kDtype, kCols>& own,
                             const Run<kDtype, kCols>& other) const {
    const FloatPair x = own.pair(i), partner = config::interleaved ? swapped(x) : other.pair(i);
    return fused_multiply_add(x, cos(i), partner * sin(i));
  }

  CAKE_DEVICE Floats apply(const Chunk& own) const {
    Chunk other = own;
#pragma unroll
    for (int i = 0; !config::interleaved && i < Chunk::kWords; ++i)
      other.word[i] = __shfl_sync(~0u, own.word[i], partner_ / kRunCols, blockDim.x);
    Floats result;
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      result.set_pair(i, is_rotated_ ? pair(i, own, other) : own.pair(i));
    return result;
  }

 private:
  static constexpr bool kSharesAngles = config::interleaved && !config::per_column;
  static constexpr int kAngles = kSharesAngles ? kCols / 2 : kCols;
  using Angles = Run<kAngleDtype, kAngles>;

  static CAKE_DEVICE FloatPair swapped(FloatPair x) { return {x.high, x.low}; }

  CAKE_DEVICE Angles load(const AngleElement* angles) const {
    return GlobalMemory<Fit::kAligned>::load_or_zero<kAngleDtype, kAngles>(angles,
                                                                           is_rotated_ && exists_);
  }

  // For columns 2i and 2i + 1.
  static CAKE_DEVICE FloatPair of_columns(const Angles& angles, int i) {
    if (!kSharesAngles) return angles.pair(i);
    return i % 2 ? angles.pair(i / 2).high : angles.pair(i / 2).low;
  }

  CAKE_DEVICE FloatPair cos(int i) const { return of_columns(cos_, i); }

  // In backward, a column's sine is the one by which forward multiplied it.
  CAKE_DEVICE FloatPair sin(int i) const {
    const float one = exists_ ? 1.0f : float_from(0x7FFFFFFF);
    const FloatPair sines = of_columns(sin_, i);
    if (!config::interleaved) return sines * (one * sine_sign(is_second_));
    const FloatPair signs{one * sine_sign(false), one * sine_sign(true)};
    return (config::backward ? swapped(sines) : sines) * signs;
  }

  bool is_second_, is_rotated_, exists_;
  u32 partner_;  // the first column of the run that it pairs with
  Angles cos_, sin_;
};

}  // namespace cake::rope
