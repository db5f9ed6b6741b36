// TMA copies of contiguous bytes, which need no tensor map. From sm_90.
#pragma once

#include "common/ptx_hopper.cuh"

namespace cake::ptx {

// Starts to copy whole, aligned runs of 16 bytes to shared memory. They count towards the barrier.
CAKE_DEVICE void cp_async_bulk(void* to, const void* from, u32 bytes, const Mbarrier& barrier,
                               CachePolicy<true> policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(barrier.address()), "l"(policy.bits)
      : "memory");
}

}  // namespace cake::ptx
