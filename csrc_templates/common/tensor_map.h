// The driver's description of a matrix for the copy engine.
#pragma once

#include "common/base.h"

namespace cake {

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// The width of the boxes that it copies, which is that of their swizzle.
constexpr int kBoxBytes = 128, kBoxCols = kBoxBytes / sizeof(u16);

}  // namespace cake
