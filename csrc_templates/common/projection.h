// The arguments of a kernel that multiplies tokens by one weight, or by gate's and up's and gates.
#pragma once

#include "common/adjustments.h"
#include "common/base.h"

namespace cake {

// 16-bit rows, `stride` elements apart.
struct Rows {
  u16* data;
  i64 stride;

  CAKE_INLINE u16* at(u32 row, u32 col = 0) const { return data + (row * stride + col); }
};

// It may be null. The offset stays apart: CUDA 13.0's ptxas has miscompiled the test of a pointer
// that was chosen between null and a sum.
struct Bias {
  const u16* data;
  u32 offset;

  CAKE_INLINE const u16* at(u32 col) const { return data + (offset + col); }
};

// How a weight's rows hold gate and up. With no gate, there is only what is activated.
enum class Gates { kHalves, kInterleaved, kNone };

// Where there are two of a thing, they are gate's and up's. A plain GEMM has only the first.
struct Projection {
  u32 tokens, features, depth;
  Rows x, weight[2];
  const u16* bias[2];  // each may be null
  Rows out;
  Rows projected[2];  // the GEMM's results before the activation; null if they are not wanted
  Adjustments adjustments;
  Rows gradient[2];  // in backward
};

}  // namespace cake
