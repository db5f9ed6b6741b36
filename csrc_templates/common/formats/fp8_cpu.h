// FP8 on the CPU. An encoder is made from a block's maximum, and turns runs into codes.
#pragma once

#include <string.h>

#include "common/cpu_math.h"
#include "common/formats/fp8.h"

namespace cake {

// Writes a scale, at any alignment.
constexpr auto kStore = [](u8* to, auto value, bool wanted = true) {
  if (wanted) memcpy(to, &value, sizeof value);
};

template <const Format& kFormat, Dtype kDtype>
class CpuEncoder {
  static_assert(kFormat.code_bits == 8 || !kFormat.quantizes(), "this encoder writes E4M3");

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

  CAKE_INLINE CpuEncoder(Element amax, const ScaleRule& rule)
      : scale_(kFormat.scale == ScaleType::kE8M0
                   ? mx_scale(widen<kDtype>(amax))
                   : rule(widen<kDtype>(amax), [](float scale) { return 1.0f / scale; })) {}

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

  // Writes a block, or the `room` codes of it that there is room for.
  CAKE_INLINE void write_block(const Element* values, int room, u8* codes) const {
    constexpr int kBlock = kFormat.block;
    u8 partial[kBlock];
    write(values, kBlock, room >= kBlock ? codes : partial);
    if (room < kBlock) memcpy(codes, partial, room);
  }

 private:
  Scale scale_;
};

}  // namespace cake
