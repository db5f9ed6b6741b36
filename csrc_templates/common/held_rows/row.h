// A row that is read from memory once and then held, while a family makes passes over it. The
// family writes those passes once, for any `Row`: a RegisterRow, a SharedRow or a CpuRow.
//
//   fold(start, add)                calls `add(partial, inputs...)` on each of this thread's
//                                   columns. A partial result has `merge`.
//   for_each_block(body)            calls `body(maxima, fold)` for each block of them that can be
//                                   folded without another read, as an online softmax needs
//   reduce(own, identity, across)   gives all of the row's threads the same total of a struct of
//                                   floats. `across(lanes, own)` reduces it over some `Lanes`.
//   sum(own)                        the same for `Sums`
//   any(condition)                  whether it holds in any row that reduces in step with this one
//   write(result)                   stores `result(inputs...)` in each visible column
//   index(), is_leader()            for what is read or written once for each row
//
// A `Spec` describes the family's rows:
//
//   Args                   derives from RowArgs. Its `visible_cols(row)` says how much is read.
//   kInputs                1 or 2
//   kDtype, kSecondDtype   the result has the first input's
//   masked_result()        what is written beyond the visible columns
//   padding(args)          what a GPU reads there. With kPaddingIsNeutral it changes no sum, so a
//                          fold need not leave it out.
#pragma once

#include "common/rows/strided.h"

namespace cake::held {

constexpr int kChunkBytes = 16;
constexpr int kMaxCtas = 16;  // in a cluster

// A thread works on this many neighbouring columns at once: a chunk of the wider dtype.
CAKE_INLINE constexpr int chunk_cols(Dtype first, Dtype second) {
  return kChunkBytes / max(bytes_of(first), bytes_of(second));
}

struct RowArgs {
  u32 rows, cols;
  u32 first_evicted_row;  // from it on, a GPU's loads have an evict-first hint
  u32 log2_ctas;          // of the cluster that holds a row
  StridedRows inputs[2];
  StridedRows out;  // may be the first input, and is that where nothing is written
  u32 kept_chunks;  // of each input, by each thread, in shared memory
  u32 rows_ahead;   // how far ahead the L2 is asked for a row, unless 0
};

// Each input's largest value in a block, or at least its padding. NaNs are left out.
struct Maxima {
  float first, second;
};

template <int N>
struct Sums {
  float terms[N];

  CAKE_KERNEL_INLINE void merge(const Sums& other) {
    for (int i = 0; i < N; ++i) terms[i] += other.terms[i];
  }
};

// Calls `function(leading..., first)`, or with two inputs `function(leading..., first, second)`.
template <class Spec, class Function, class... Leading>
CAKE_KERNEL_INLINE auto call(Function function, float first, float second, Leading&... leading) {
  if constexpr (Spec::kInputs == 2) {
    return function(leading..., first, second);
  } else {
    return function(leading..., first);
  }
}

}  // namespace cake::held
