// The floating-point types that tensors hold. Arithmetic is always on floats.
#pragma once

#include "common/base.h"

namespace cake {

enum class Dtype { kBf16, kFp16, kFp32 };

CAKE_INLINE constexpr Dtype dtype_named(const char* name) {
  return look_up<Dtype>("dtype", name,
                        {{"bf16", Dtype::kBf16}, {"fp16", Dtype::kFp16}, {"fp32", Dtype::kFp32}});
}

CAKE_INLINE constexpr int bytes_of(Dtype dtype) { return dtype == Dtype::kFp32 ? 4 : 2; }

template <Dtype kDtype>
using Bits = If<kDtype == Dtype::kFp32, u32, u16>;

}  // namespace cake
