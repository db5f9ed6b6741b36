// Copies from global to shared memory that pass through no register.
#pragma once

#include "common/ptx_hopper.cuh"

namespace cake::ptx {

// Starts to copy 16 bytes.
CAKE_DEVICE void cp_async(void* to, const void* from, CachePolicy<true> policy) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
      "l"(from), "l"(policy.bits)
      : "memory");
}

// Until this thread's copies have landed.
CAKE_DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace cake::ptx
