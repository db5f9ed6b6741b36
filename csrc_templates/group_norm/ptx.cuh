// The PTX that only this family uses.
#pragma once

#include "common/ptx_hopper.cuh"

namespace cake::ptx {

// Starts to copy 16 bytes to shared memory.
template <bool kWide, bool kHasHint>
CAKE_DEVICE void cp_async_run(void* to, const void* from, CachePolicy<kHasHint> policy) {
  const u32 address = shared_address(to);
  if constexpr (kHasHint && kWide) {
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2;" ::"r"(address),
        "l"(from), "l"(policy.bits)
        : "memory");
  } else if constexpr (kHasHint) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(address),
                 "l"(from), "l"(policy.bits)
                 : "memory");
  } else if constexpr (kWide) {
    cp_async(address, from, true);
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
  }
}

CAKE_DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// These two reach the L2, where all CTAs meet. Each word is atomic, and nothing is ordered.
CAKE_DEVICE Words<4> load_relaxed(const void* address) {
  Words<4> v;
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "l"(address));
  return v;
}

CAKE_DEVICE void store_relaxed(void* address, Words<4> v) {
  asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address),
               "r"(v.word[0]), "r"(v.word[1]), "r"(v.word[2]), "r"(v.word[3])
               : "memory");
}

}  // namespace cake::ptx
