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
  static CAKE_INLINE Element maximum(const Element* values, int count) {
    using Signed = If<sizeof(Element) == 2, short, int>;
    Signed amax = 0;
#pragma omp simd reduction(max : amax)
    for (int i = 0; i < count; ++i) amax = max<Signed>(amax, values[i] & Element(~0u) >> 1);
    return amax;
  }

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

 private:
  struct Math {
    static CAKE_INLINE float reciprocal(float x) { return 1.0f / x; }
    static CAKE_INLINE u32 encode_e4m3(float x) { return cake::encode_e4m3(x); }
    static CAKE_INLINE float decode_e4m3(u32 code) { return cake::decode_e4m3(code); }
  };

  Scale scale_;
};

}  // namespace cake
