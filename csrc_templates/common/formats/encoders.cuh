// Quantizing on the GPU. An encoder is made from a block's maximum, and turns runs into codes.
#pragma once

#include "common/formats/codes.cuh"
#include "common/formats/scales.h"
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

template <const Format& kFormat, int kArch>
using CodesOf = If<kFormat.is_fp4(), E2M1<kArch>, E4M3<kArch>>;

// What is right for every format and dtype.
template <const Format& kFormat, Dtype kDtype, int kArch>
class GeneralEncoder {
 public:
  using Maximum = Amax<kDtype, kArch>;

  static CAKE_DEVICE Maximum start() { return Maximum(); }

  CAKE_DEVICE GeneralEncoder(Maximum amax, const ScaleRule& rule, float global = 1)
      : scale_(scale_of<kFormat, Math>(amax.value(), rule, global)) {}

  CAKE_DEVICE explicit GeneralEncoder(float given) : scale_{bits_of(given), 1.0f / given} {}

  CAKE_DEVICE u32 scale() const { return scale_.bits; }

  template <int N>
  CAKE_DEVICE auto codes(const Run<kDtype, N>& run) const {
    Words<N / 4> fours;
#pragma unroll
    for (int i = 0; i < N / 4; ++i) {
      fours.word[i] = Codes::encode(scaled(run.pair(2 * i)), scaled(run.pair(2 * i + 1)));
    }
    return Codes::pack(fours);
  }

 private:
  using Codes = CodesOf<kFormat, kArch>;

  struct Math {
    static CAKE_DEVICE float reciprocal(float x) {
      const float estimate = ptx::reciprocal_approx(x);
      return fused_multiply_add(estimate, fused_multiply_add(-x, estimate, 1.0f), estimate);
    }
    static CAKE_DEVICE u32 encode_e4m3(float x) {
      return E4M3<kArch>::encode(FloatPair(x, 0), FloatPair(0)) & 0xFF;
    }
    static CAKE_DEVICE float decode_e4m3(u32 code) {
      if constexpr (kArch >= 890) {
        return ptx::widen_e4m3(code);
      } else {
        return cake::decode_e4m3(code);
      }
    }
  };

  CAKE_DEVICE FloatPair scaled(FloatPair x) const {
    return kFormat.scope == Scope::kTensor ? scaled_or_nan(x, scale_.inverse) : x * scale_.inverse;
  }

  Scale scale_;
};

// MxScale on both halves of a word. Scaling by a power of two is exact in BF16, but for values
// that round to zero either way, so this never widens.
template <const Format& kFormat, int kArch>
class Bf16MxEncoder {
 public:
  using Maximum = Amax<Dtype::kBf16, kArch>;

  static CAKE_DEVICE Maximum start() { return Maximum(Mx::kLeastAmax >> 16); }

  CAKE_DEVICE Bf16MxEncoder(Maximum amax, const ScaleRule&, float = 1) {
    const bf16x2 power = (((Mx::kTop + Mx::kOne) >> 16) * 0x10001 - amax.bits()) & 0x7F807F80;
    inverse_ = ptx::multiply_add(amax.bits(), 0, power);
  }

  CAKE_DEVICE u32 scale() const { return 254 - (inverse_ >> 7); }  // in the low byte

  template <int N>
  CAKE_DEVICE auto codes(const Run<Dtype::kBf16, N>& run) const {
    Words<N / 4> fours;
#pragma unroll
    for (int i = 0; i < N / 4; ++i) {
      fours.word[i] = Codes::encode(ptx::multiply(run.word[2 * i], inverse_),
                                    ptx::multiply(run.word[2 * i + 1], inverse_));
    }
    return Codes::pack(fours);
  }

 private:
  using Codes = CodesOf<kFormat, kArch>;
  using Mx = MxScale<kFormat>;

  bf16x2 inverse_;
};

template <const Format& kFormat, Dtype kDtype, int kArch>
using EncoderOf = If<kFormat.scale == ScaleType::kE8M0 && kDtype == Dtype::kBf16 && kArch >= 890,
                     Bf16MxEncoder<kFormat, kArch>, GeneralEncoder<kFormat, kDtype, kArch>>;

}  // namespace cake
