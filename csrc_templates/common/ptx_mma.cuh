// Named wrappers for the PTX that feeds tensor cores straight from global memory.
#pragma once

#include "common/elements.h"
#include "common/ptx.cuh"

namespace cake::ptx {

// Zeros unless `live`. For what is read once: it displaces as little as it can from either cache.
CAKE_DEVICE Words<4> load_once_if(bool live, const void* address) {
  Words<4> v{};
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %4, 0;\n"
      "@p ld.global.nc.L1::no_allocate.L2::cache_hint.L2::256B.v4.b32 {%0, %1, %2, %3}, [%5], %6; }"
      : "+r"(v.word[0]), "+r"(v.word[1]), "+r"(v.word[2]), "+r"(v.word[3])
      : "r"(+live), "l"(address), "l"(evict_first_if(true).bits));
  return v;
}

// sum += a * b, of 16 x 16 by 16 x 8. Lane 4g + q holds rows g and g + 8 of a and of the sum, and
// column g of b. Its columns of the sum are 2q and 2q + 1.
template <Dtype kDtype>
CAKE_DEVICE void multiply_16x8x16(float (&sum)[4], Words<4> a, Words<2> b) {
#define CAKE_MMA(type)                                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                            \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"            \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                          \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b.word[0]), \
        "r"(b.word[1]))
  if constexpr (kDtype == Dtype::kBf16) {
    CAKE_MMA("bf16");
  } else {
    CAKE_MMA("f16");
  }
#undef CAKE_MMA
}

}  // namespace cake::ptx
