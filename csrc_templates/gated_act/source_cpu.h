// The first two phases of the CPU kernel: load a run of a row, and compute its values.
#pragma once

#include <string.h>

#include "common/cpu_math.h"
#include "common/cpu_parallel.h"
#include "gated_act/configured.h"

namespace cake::gated_act {
namespace {

constexpr int kCols = config::tile_cols;  // the longest run

// A 16-bit gate has 65,536 values, and a look-up is quicker than a correctly rounded 2^t.
constexpr bool kHasTable = kStage != Stage::kQuantize && sizeof(Element) == 2 && !config::adjusted;

struct CurveTable {
  static constexpr u32 kGates = kHasTable ? 1 << 16 : 1;
  // Each entry is the value and, for backward, the slope.
  static constexpr int kFloats = kForm.backward() ? 2 : 1;

  float of[kGates][kFloats];

  CurveTable() {
    const IeeeArithmetic ieee;
    const Formula<CpuMath<kDtype>> formula(Args{});
    for (u32 gate = 0; gate < kGates; ++gate) {
      const Curve<float> f = formula.curve(widen<kDtype>(gate));
      memcpy(of[gate], &f, sizeof of[gate]);
    }
  }
};
const CurveTable table;

CAKE_INLINE void activate(const Args& args, u32 row, u32 first, int gates, Element* __restrict out,
                          int pitch, float* __restrict terms) {
  constexpr int kStep = kInterleaved ? 2 : 1;
  const Element* const gate = element_at(args.gate, args.gate_stride, row, kStep * first);
  const Element* const up = !config::gated ? gate
                            : kStep == 2   ? gate + 1
                                           : element_at(args.up, args.up_stride, row, first);
  const Element* const grad =
      kForm.backward() ? element_at(args.grad, args.grad_stride, row, first) : gate;
  const float weight = config::weighted ? args.row_weights[row] : 1;
  const Formula<CpuMath<kDtype>> formula(args);

  float found[kCols][CurveTable::kFloats];
  if constexpr (kHasTable) {
#pragma GCC unroll 8
    for (int i = 0; i < gates; ++i) memcpy(found[i], table.of[gate[kStep * i]], sizeof found[i]);
  }
  for (int i = 0; i < gates; ++i) {
    const float g = widen<kDtype>(gate[kStep * i]);
    const Curve<float> f =
        kHasTable ? Curve<float>{found[i][0], found[i][CurveTable::kFloats - 1]} : formula.curve(g);
    const auto results =
        formula(f, g, widen<kDtype>(up[kStep * i]), widen<kDtype>(grad[i]), weight);
    out[kColsPerGate * i] = narrow<kDtype>(results.part[0]);
    if (kForm.backward() && config::gated)
      out[kParts == 2 ? pitch + i : 2 * i + 1] = narrow<kDtype>(results.part[1]);
    if (kForm.recomputes()) out[kParts * pitch + i] = narrow<kDtype>(results.recomputed);
    if (kForm.sums_rows()) terms[i] = results.weight_grad;
  }
}

// A tile's runs are too short, and too far apart, for the processor to see the next one coming.
CAKE_INLINE void prefetch_inputs(const Args& args, u32 row, u32 col, int count) {
  constexpr int kStep = kInterleaved ? 2 : 1;
  const u32 first = col / kColsPerGate, gates = count / kColsPerGate;
  prefetch(element_at(args.gate, args.gate_stride, row, kStep * first), kStep * gates);
  if (kForm.has_up() && !kInterleaved)
    prefetch(element_at(args.up, args.up_stride, row, first), gates);
  if (kForm.backward()) prefetch(element_at(args.grad, args.grad_stride, row, first), gates);
}

// Computes `count` columns of each part, `pitch` apart, and pads them with zeros to whole blocks.
void compute(const Args& args, bool live, u32 row, u32 col, int count, Element* out, int pitch) {
  const int gates = live ? count / kColsPerGate : 0;
  float terms[kCols];
  if constexpr (kStage == Stage::kQuantize) {
    memcpy(out, element_at(args.gate, args.gate_stride, row, col), gates * sizeof(Element));
  } else if (live) {
    activate(args, row, col / kColsPerGate, gates, out, pitch, terms);
  }
  const int done = gates * kColsPerGate, padded = round_up(count, kBlock);
  for (int part = 0; done < padded && part < kParts; ++part) {
    memset(out + part * pitch + done, 0, (padded - done) * sizeof(Element));
  }
  for (int i = 0; kForm.sums_rows() && args.workspace && i < count; i += kSumCols) {
    const int summed = live ? min(kSumCols, count - i) / kColsPerGate : 0;
    args.workspace[u64(row) * args.sums_per_row() + (col + i) / kSumCols] =
        sum_pairwise(terms + i / kColsPerGate, summed);
  }
}

}  // namespace
}  // namespace cake::gated_act
