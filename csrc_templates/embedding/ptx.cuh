// The PTX that only this family needs.
#pragma once

#include "common/ptx.cuh"

namespace cake::embedding {

// Counts one arrival, and returns how many came before. It publishes this thread's earlier stores,
// and makes visible those of the threads that came before.
CAKE_DEVICE u32 atom_add_acq_rel(u32* counter) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;"
               : "=r"(before)
               : "l"(counter)
               : "memory");
  return before;
}

}  // namespace cake::embedding
