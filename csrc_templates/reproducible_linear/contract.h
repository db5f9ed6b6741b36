// The order of operations, which docs/reproducible.md states. It is a format, and never changes.
#pragma once

#include "common/base.h"

namespace cake::reproducible_linear {

// A row is cut into panels, and a panel into pieces, which are dealt out in turn to its chains.
// A chain is FMAs from zero, in the order of its columns. The total adds the chains, in order.
// It starts at +0 and so is never -0: zeros that pad a row change no bit.
constexpr u32 kPanelCols = 4096, kPieceCols = 16, kChains = 16;
constexpr u32 kDealCols = kChains * kPieceCols;  // from one piece of a chain to its next

CAKE_KERNEL_INLINE float with_one_nan(float x) { return x == x ? x : float_from(0x7FC00000); }

}  // namespace cake::reproducible_linear
