// Where the rows of a tensor lie, for kernels that take two levels of stride.
#pragma once

#include "common/base.h"

namespace cake {

// Divides numbers below 2^31 by a multiplication and a shift.
struct FastDivisor {
  u32 multiplier, shift;

  static CAKE_INLINE FastDivisor of(u32 divisor) {
    u32 shift = 31;
    while (1u << (shift - 31) < divisor) ++shift;
    return {u32(ceil_div(1ull << shift, divisor)), shift};
  }

  CAKE_INLINE u32 divide(u32 n) const { return u64(n) * multiplier >> shift; }
};

// Rows that are `stride` elements apart. They may be nested, as heads are in the tokens of a slice
// of QKV: then `gap` more elements follow every `inner_rows` of them.
struct StridedRows {
  void* data;
  i64 stride;
  i64 gap = 0;
  FastDivisor inner_rows{};

  template <class Element, bool kMayBeNested = true>
  CAKE_INLINE Element* at(u32 row, u32 col) const {
    const i64 gaps = kMayBeNested ? inner_rows.divide(row) * gap : 0;
    return static_cast<Element*>(data) + (row * stride + gaps + col);
  }
};

}  // namespace cake
