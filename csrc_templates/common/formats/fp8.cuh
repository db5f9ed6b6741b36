// FP8 on the GPU. An encoder is made from a block's maximum, and turns runs into codes.
#pragma once

#include "common/formats/fp8.h"
#include "common/rows/reduce.cuh"
#include "common/run.cuh"

namespace cake {

// The largest magnitude so far, or NaN. 16-bit values are compared two at a time, and FP16 as if it
// were BF16: magnitudes are in the order of their bits, and what is NaN as BF16 is NaN as FP16.
template <Dtype kDtype, int kArch>
class Amax {
 public:
  CAKE_DEVICE explicit Amax(u32 least_bits = 0) : bits_(least_bits) {}

  template <int N>
  CAKE_DEVICE void add(const Run<kDtype, N>& run) {
#pragma unroll
    for (int i = 0; i < run.kWords; ++i) bits_ = larger(bits_, run.word[i]);
  }

  template <int kLanes>
  CAKE_DEVICE void reduce_lanes() {
    Lanes<kLanes>::reduce(larger, bits_);
  }

  template <class Owner>
  CAKE_DEVICE void reduce_row(u32* slots) {
    if (Owner::is_within_warp()) return Owner::Warp::reduce(larger, bits_);
    bits_ = row_reduce<Owner>(bits(), 0u, slots,
                              [](auto, u32 own) { return __reduce_max_sync(~0u, own); });
  }

  // A 16-bit magnitude is in both halves.
  CAKE_DEVICE u32 bits() const {
    return kDtype == Dtype::kFp32 ? bits_ : ptx::magnitude(larger(bits_, ptx::swap_halves(bits_)));
  }

  CAKE_DEVICE float value() const { return widen<kDtype>(bits()); }

 private:
  static CAKE_DEVICE u32 larger(u32 most, u32 word) {
    return kDtype == Dtype::kFp32 ? max(most, word & 0x7FFFFFFF)
                                  : ptx::max_magnitude<kArch>(most, word);
  }

  u32 bits_;
};

template <int kArch>
CAKE_DEVICE u32 encode_four(FloatPair first, FloatPair second) {
  if constexpr (kArch >= 890) {
    return ptx::round_to_e4m3x4(first.low, first.high, second.low, second.high);
  } else {
    return encode_e4m3(first.low) | encode_e4m3(first.high) << 8 | encode_e4m3(second.low) << 16 |
           encode_e4m3(second.high) << 24;
  }
}

// What is right for every format and dtype.
template <const Format& kFormat, Dtype kDtype, int kArch>
class GeneralEncoder {
 public:
  using Maximum = Amax<kDtype, kArch>;

  static CAKE_DEVICE Maximum start() { return Maximum(); }

  CAKE_DEVICE GeneralEncoder(Maximum amax, const ScaleRule& rule)
      : scale_(kFormat.scale == ScaleType::kE8M0 ? mx_scale(amax.value())
                                                 : rule(amax.value(), reciprocal)) {}

  CAKE_DEVICE explicit GeneralEncoder(float given) : scale_{bits_of(given), 1.0f / given} {}

  CAKE_DEVICE u32 scale() const { return scale_.bits; }

  template <int N>
  CAKE_DEVICE Words<N / 4> codes(const Run<kDtype, N>& run) const {
    static_assert(kFormat.code_bits == 8, "these encoders write E4M3");
    Words<N / 4> result;
#pragma unroll
    for (int i = 0; i < N / 4; ++i) {
      result.word[i] = encode_four<kArch>(scaled(run.pair(2 * i)), scaled(run.pair(2 * i + 1)));
    }
    return result;
  }

 private:
  static CAKE_DEVICE float reciprocal(float x) {
    const float estimate = ptx::reciprocal_approx(x);
    return fused_multiply_add(estimate, fused_multiply_add(-x, estimate, 1.0f), estimate);
  }

  CAKE_DEVICE FloatPair scaled(FloatPair x) const {
    return kFormat.scope == Scope::kTensor ? scaled_or_nan(x, scale_.inverse) : x * scale_.inverse;
  }

  Scale scale_;
};

// mx_scale on both halves of a word. Scaling by a power of two is exact in BF16, but for values
// that round to zero either way, so this never widens.
template <int kArch>
class Bf16MxEncoder {
 public:
  using Maximum = Amax<Dtype::kBf16, kArch>;

  static CAKE_DEVICE Maximum start() { return Maximum(kLeastMxAmax >> 16); }

  CAKE_DEVICE Bf16MxEncoder(Maximum amax, const ScaleRule&) {
    const ptx::bf16x2 power = ((0x43E0u + 0x3F80u) * 0x10001 - amax.bits()) & 0x7F807F80;
    inverse_ = ptx::multiply_add(amax.bits(), 0, power);
  }

  CAKE_DEVICE u32 scale() const { return 254 - (inverse_ >> 7); }  // in the low byte

  template <int N>
  CAKE_DEVICE Words<N / 4> codes(const Run<Dtype::kBf16, N>& run) const {
    Words<N / 4> result;
#pragma unroll
    for (int i = 0; i < N / 4; ++i) {
      result.word[i] = ptx::round_to_e4m3x4(ptx::multiply(run.word[2 * i], inverse_),
                                            ptx::multiply(run.word[2 * i + 1], inverse_));
    }
    return result;
  }

 private:
  ptx::bf16x2 inverse_;
};

template <const Format& kFormat, Dtype kDtype, int kArch>
using EncoderOf = If<kFormat.code_bits == 8 && kFormat.scale == ScaleType::kE8M0 &&
                         kDtype == Dtype::kBf16 && kArch >= 890,
                     Bf16MxEncoder<kArch>, GeneralEncoder<kFormat, kDtype, kArch>>;

}  // namespace cake
