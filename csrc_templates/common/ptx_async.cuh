// Named wrappers for the PTX of copies that a thread waits for, and of words that CTAs exchange.
#pragma once

#include "common/ptx_hopper.cuh"

namespace cake::ptx {

// Starts to copy 16 bytes to shared memory, or 8, which go through the L1 and take no hint.
template <int kBytes = 16, bool kHasHint>
CAKE_DEVICE void cp_async(void* to, const void* from, CachePolicy<kHasHint> policy) {
  const u32 address = shared_address(to);
  if constexpr (kBytes == 8) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(address), "l"(from) : "memory");
  } else if constexpr (kHasHint) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(address),
                 "l"(from), "l"(policy.bits)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
  }
}

// Until this thread's copies have landed.
CAKE_DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// These two reach the L2, where all CTAs meet. Each word is atomic, and nothing is ordered.
template <int N>
CAKE_DEVICE Words<N> load_relaxed(const Words<N>* address) {
  static_assert(N == 2 || N == 4);
  Words<N> v;
  if constexpr (N == 2) {
    asm volatile("ld.relaxed.gpu.global.v2.b32 {%0, %1}, [%2];"
                 : "=r"(v.word[0]), "=r"(v.word[1])
                 : "l"(address));
  } else {
    asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
                 : "l"(address));
  }
  return v;
}

template <int N>
CAKE_DEVICE void store_relaxed(Words<N>* address, Words<N> v) {
  static_assert(N == 2 || N == 4);
  if constexpr (N == 2) {
    asm volatile("st.relaxed.gpu.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(v.word[0]),
                 "r"(v.word[1])
                 : "memory");
  } else {
    asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address),
                 "r"(v.word[0]), "r"(v.word[1]), "r"(v.word[2]), "r"(v.word[3])
                 : "memory");
  }
}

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

}  // namespace cake::ptx
