// Quantizing on the CPU. An encoder is made from a block's maximum, and turns runs into codes.
#pragma once

#include <string.h>

#include "common/cpu_math.h"
#include "common/formats/scales.h"

namespace cake {

// Writes a scale, at any alignment.
constexpr auto kStore = [](u8* to, auto value, bool wanted = true) {
  if (wanted) memcpy(to, &value, sizeof value);
};

template <const Format& kFormat, Dtype kDtype>
class CpuEncoder {
 public:
  using Element = Bits<kDtype>;

  // Magnitudes are in the order of their bits, with NaN last.
  using Magnitude = If<sizeof(Element) == 2, short, int>;
  static CAKE_INLINE Magnitude magnitude(Element x) { return x & Element(~0u) >> 1; }

  static CAKE_INLINE Element maximum(const Element* values, int count) {
    Magnitude amax = 0;
#pragma omp simd reduction(max : amax)
    for (int i = 0; i < count; ++i) amax = max(amax, magnitude(values[i]));
    return amax;
  }

  CpuEncoder() = default;

  CAKE_INLINE CpuEncoder(Element amax, const ScaleRule& rule, float global = 1)
      : scale_(scale_of<kFormat, Math>(widen<kDtype>(amax), rule, global)) {}

  CAKE_INLINE explicit CpuEncoder(float given) : scale_{bits_of(given), 1.0f / given} {}

  CAKE_INLINE u32 scale() const { return scale_.bits; }

  CAKE_INLINE void write(const Element* __restrict values, int count, u8* __restrict codes) const {
    const float inverse = scale_.inverse;
#pragma omp simd
    for (int i = 0; i < count; ++i) {
      const float x = widen<kDtype>(values[i]);
      codes[i] =
          encode_e4m3(kFormat.scope == Scope::kTensor ? scaled_or_nan(x, inverse) : x * inverse);
    }
  }

  // Writes a block, or the `room` codes of it that there is room for. FP4's blocks are whole.
  CAKE_INLINE void write_block(const Element* values, int room, u8* codes) const {
    constexpr int kBlock = kFormat.block;
    if constexpr (kFormat.is_fp4()) {
      u8 each[kBlock];
#pragma omp simd
      for (int i = 0; i < kBlock; ++i)
        each[i] = encode_e2m1(widen<kDtype>(values[i]) * scale_.inverse);
      for (int i = 0; i < kBlock / 2; ++i) codes[i] = each[2 * i] | each[2 * i + 1] << 4;
    } else {
      u8 partial[kBlock];
      write(values, kBlock, room >= kBlock ? codes : partial);
      if (room < kBlock) memcpy(codes, partial, room);
    }
  }

  // Writes `count` codes, with an encoder for each block of them.
  static CAKE_INLINE void write_blocks(const CpuEncoder* __restrict encoders,
                                       const Element* __restrict values, int count,
                                       u8* __restrict codes) {
    constexpr int kBlock = kFormat.block;
    int first = 0;
    for (; first + kBlock <= count && encoders->has_integer_path(); first += kBlock, ++encoders) {
#pragma omp simd
      for (int i = first; i < first + kBlock; ++i)
        codes[i] = encoders->encode_as_integer(values[i]);
    }
    for (; first < count; first += kBlock, ++encoders)
      encoders->write_block(values + first, count - first, codes + bytes_of_codes(kFormat, first));
  }

 private:
  // An MX scale only shifts the exponent of a BF16, unless it is NaN or lets subnormals count.
  static constexpr u32 kLeastShift = 11;
  CAKE_INLINE bool has_integer_path() const {
    return kFormat.scale == ScaleType::kE8M0 && !kFormat.is_fp4() && kDtype == Dtype::kBf16 &&
           scale_.bits > kLeastShift && scale_.bits < 255;
  }

  // encode_e4m3 in 16-bit lanes. `fixed` becomes 256 * (32 + the unrounded code): it is linear in
  // the shifted bits, with a slope that doubles at each binade up to E4M3's first normal one.
  CAKE_INLINE u8 encode_as_integer(u16 bits) const {
    const short shift = (scale_.bits - kLeastShift) << 7;
    u16 fixed = max<short>((bits & 0x7FFF) - shift, 0);
    fixed += max<short>(fixed, 256);
    fixed += max<short>(fixed, 768);
    fixed += max<short>(fixed, 2048);
    fixed += max<short>(fixed, 5120);
    const u16 rounded = fixed + (127 - 32 * 256) + (fixed >> 8 & 1);
    return u16(rounded | (bits & 0x8000)) >> 8;
  }

  struct Math {
    static CAKE_INLINE float reciprocal(float x) { return 1.0f / x; }
    static CAKE_INLINE u32 encode_e4m3(float x) { return cake::encode_e4m3(x); }
    static CAKE_INLINE float decode_e4m3(u32 code) { return cake::decode_e4m3(code); }
  };

  Scale scale_;
};

}  // namespace cake
