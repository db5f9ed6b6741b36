// Where the FP32 scales of a block-scaled GEMM lie.
#pragma once

#include "common/base.h"

namespace cake::gemm {

// A scale for each block of 128 columns, in each row, or block of rows, of a stack of matrices.
struct ScaleGrid {
  float* data;
  u32 layer_stride, row_stride, block_stride;

  CAKE_INLINE float* at(u32 layer, u32 row, u32 block = 0) const {
    return data + (u64(layer) * layer_stride + u64(row) * row_stride + u64(block) * block_stride);
  }
};

struct BlockScales {
  ScaleGrid a, b[2], out;
};

}  // namespace cake::gemm
