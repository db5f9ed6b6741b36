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

// The L2 evicts these lines first.
CAKE_DEVICE void store_streaming(void* address, ptx::Words<4> v) {
  asm volatile("st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(v.word[0]),
               "r"(v.word[1]), "r"(v.word[2]), "r"(v.word[3]));
}

}  // namespace cake::embedding
