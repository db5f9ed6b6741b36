// A gradient of a weight is a sum over rows. Each CTA or task stores its part of that sum, and a
// second pass adds the parts in a fixed order.
#pragma once

#include "common/base.h"

namespace cake {

// The second pass, for up to two vectors of `cols` columns.
struct PartialSums {
  struct Vector {
    const float* first;  // of `count` parts, which are `pitch` floats apart
    u32 count;
    void* total;
  };

  // A CTA takes a warp's width of columns of one vector.
  static constexpr BlockShape kBlock{kWarpSize, 0, 16};

  u32 cols, pitch, vectors;
  Vector vector[2];

  CAKE_INLINE Grid grid() const { return {ceil_div(cols, kWarpSize), vectors}; }
};

}  // namespace cake
