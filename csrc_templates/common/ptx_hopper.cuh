// Named wrappers for the PTX of sm_90a: clusters, barriers, TMA and wgmma.
#pragma once

#include "common/ptx.cuh"

namespace cake::ptx {

CAKE_DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Threads

// Lane 0's value. The compiler then knows that the warp agrees, and may use a uniform register.
CAKE_DEVICE u32 uniform(u32 value) { return __shfl_sync(~0u, value, 0); }

// True in one lane of a whole warp, and always the same one.
CAKE_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

CAKE_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// Its two halves, which order no memory.
CAKE_DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;"); }
CAKE_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same place in the shared memory of a CTA of the cluster.
template <class T>
CAKE_DEVICE T* map_shared_rank(u32 cta, T* shared) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(cta));
  return shared;
}

CAKE_DEVICE void named_barrier_sync(u32 name, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

CAKE_DEVICE void named_barrier_arrive(u32 name, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

template <int kRegisters>
CAKE_DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
CAKE_DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// A barrier in shared memory. A phase ends when all its arrivals and expected bytes are in.
class Mbarrier {
 public:
  // The cluster must sync before any use.
  CAKE_DEVICE void init(u32 arrivals) {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], %1;\nfence.mbarrier_init.release.cluster;" ::"r"(
            address()),
        "r"(arrivals)
        : "memory");
  }

  CAKE_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  CAKE_DEVICE void arrive_expect_tx(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Once this thread's `cp_async` copies so far have landed.
  CAKE_DEVICE void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  // At the same barrier in a CTA of the cluster.
  CAKE_DEVICE void arrive_in(u32 cta) {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address()),
        "r"(cta)
        : "memory");
  }

  // For the end of the phase with this parity.
  CAKE_DEVICE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  CAKE_DEVICE u32 address() const { return shared_address(&state_); }

 private:
  u64 state_;
};

// Stores to the same place in a CTA of the cluster. The bytes count towards that CTA's barrier.
template <int N>
CAKE_DEVICE void st_async(u32 cta, void* to, Words<N> v, const Mbarrier& barrier) {
#define CAKE_ST_ASYNC(type, words, ...)                                            \
  asm volatile(                                                                    \
      "{ .reg .b32 to, remote; mapa.shared::cluster.u32 to, %0, %2;\n"             \
      "mapa.shared::cluster.u32 remote, %1, %2;\n"                                 \
      "st.async.shared::cluster.mbarrier::complete_tx::bytes" type " [to], " words \
      ", [remote]; }" ::"r"(shared_address(to)),                                   \
      "r"(barrier.address()), "r"(cta), __VA_ARGS__                                \
      : "memory")
  const u32* const w = v.word;
  static_assert(N == 1 || N == 2 || N == 4);
  if constexpr (N == 1) CAKE_ST_ASYNC(".b32", "%3", "r"(w[0]));
  if constexpr (N == 2) CAKE_ST_ASYNC(".v2.b32", "{%3, %4}", "r"(w[0]), "r"(w[1]));
  if constexpr (N == 4)
    CAKE_ST_ASYNC(".v4.b32", "{%3, %4, %5, %6}", "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
}

// TMA and cp.async

// Where a box starts in a stack of matrices.
struct Corner {
  u32 layer, row, col;
};

// Copies a box to the same place in each of the first kCtas CTAs of the cluster, or to this CTA
// alone. Its bytes count towards each one's barrier.
template <int kCtas, bool kEvictFirst = false>
CAKE_DEVICE void tma_load(void* to, const TensorMap& map, Corner at, const Mbarrier& barrier) {
  if constexpr (kEvictFirst) {
    static_assert(kCtas == 1);
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_"
        "hint "
        "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
        "l"(&map), "r"(at.col), "r"(at.row), "r"(at.layer), "r"(barrier.address()),
        "l"(evict_first_if(true).bits)
        : "memory");
  } else if constexpr (kCtas == 1) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, "
        "{%2, %3, %4}], [%5];" ::"r"(shared_address(to)),
        "l"(&map), "r"(at.col), "r"(at.row), "r"(at.layer), "r"(barrier.address())
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
        "cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
        "l"(&map), "r"(at.col), "r"(at.row), "r"(at.layer), "r"(barrier.address()),
        "h"(u16((1 << kCtas) - 1))
        : "memory");
  }
}

// Starts to copy 16 bytes. Unless `live`, it reads nothing and writes zeros.
CAKE_DEVICE void cp_async(u32 shared_address, const void* from, bool live) {
  asm volatile(
      "{ .reg .pred ignore; setp.eq.b32 ignore, %2, 0;\n"
      "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, ignore; }" ::"r"(shared_address),
      "l"(from), "r"(+live)
      : "memory");
}

// Starts to copy a float.
CAKE_DEVICE void cp_async(float& shared, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(&shared)), "l"(from)
               : "memory");
}

// Lets TMA read what this thread has written to shared memory.
CAKE_DEVICE void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Starts to copy a box out. What lies outside the matrix is left out.
CAKE_DEVICE void tma_store(const TensorMap& map, Corner at, const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
      "r"(at.col), "r"(at.row), "r"(at.layer), "r"(shared_address(from))
      : "memory");
}

CAKE_DEVICE void bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until all but the last of this thread's bulk groups have read their shared memory.
template <int kGroupsLeft>
CAKE_DEVICE void bulk_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kGroupsLeft) : "memory");
}

// Writes four 8 x 8 matrices of 16-bit values to shared memory. Lane 8m + r gives the address of
// row r of matrix m. Lane 4r + q holds columns 2q and 2q + 1 of row r, one word a matrix.
CAKE_DEVICE void stmatrix_x4(void* row, Words<4> v) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(v.word[0]), "r"(v.word[1]), "r"(v.word[2]), "r"(v.word[3])
      : "memory");
}

// wgmma

// The high half of a descriptor: the 128-byte swizzle, and the bytes of eight rows in sixteens.
constexpr u64 kSwizzledRows = 1ull << 62 | 8ull * 128 / 16 << 32;

// A matrix in shared memory whose rows are 128 swizzled bytes. A transposed one may go on in
// further boxes, `box_bytes` apart.
CAKE_DEVICE u64 make_smem_desc(const void* start, u32 box_bytes = 16) {
  return kSwizzledRows | box_bytes / 16 << 16 | (shared_address(start) & 0x3FFFF) / 16;
}

CAKE_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
CAKE_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kGroupsLeft>
CAKE_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kGroupsLeft) : "memory");
}

// Keeps the compiler from reading a sum before the wait that precedes this.
CAKE_DEVICE void fence_operand(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

// clang-format off
#define CAKE_REGS_32 "%3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18"
#define CAKE_REGS_64 CAKE_REGS_32 \
  ", %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34"
#define CAKE_REGS_128 CAKE_REGS_64 \
  ", %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50" \
  ", %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66"
#define CAKE_REGS_192 CAKE_REGS_128 \
  ", %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82" \
  ", %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98"
#define CAKE_REGS_256 CAKE_REGS_192 \
  ", %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114" \
  ", %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129, %130"
#define CAKE_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define CAKE_SIXTEEN(i) CAKE_FOUR(i), CAKE_FOUR(i + 4), CAKE_FOUR(i + 8), CAKE_FOUR(i + 12)
#define CAKE_OPERANDS_32 CAKE_SIXTEEN(0)
#define CAKE_OPERANDS_64 CAKE_OPERANDS_32, CAKE_SIXTEEN(16)
#define CAKE_OPERANDS_128 CAKE_OPERANDS_64, CAKE_SIXTEEN(32), CAKE_SIXTEEN(48)
#define CAKE_OPERANDS_192 CAKE_OPERANDS_128, CAKE_SIXTEEN(64), CAKE_SIXTEEN(80)
#define CAKE_OPERANDS_256 CAKE_OPERANDS_192, CAKE_SIXTEEN(96), CAKE_SIXTEEN(112)
#define CAKE_WGMMA(n, type, transposed_operands)                                       \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %2, 0;\n"                           \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type         \
               " {" CAKE_REGS_##n "}, %0, %1, add, 1, 1, " transposed_operands "; }"   \
               : "+l"(a), "+l"(b), "+r"(add), CAKE_OPERANDS_##n                        \
               : "n"(+kTransposedA), "n"(+kTransposedB))
#define CAKE_WGMMA_OF(type)                                    \
  if constexpr (N == 64) CAKE_WGMMA(128, type, "%67, %68");    \
  if constexpr (N == 96) CAKE_WGMMA(192, type, "%99, %100");   \
  if constexpr (N == 128) CAKE_WGMMA(256, type, "%131, %132");
#define CAKE_WGMMA_E4M3(n)                                                \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %2, 0;\n"              \
               "wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3" \
               " {" CAKE_REGS_##n "}, %0, %1, add, 1, 1; }"               \
               : "+l"(a), "+l"(b), "+r"(add), CAKE_OPERANDS_##n)
// clang-format on

// Starts sums = a * b, or with `add` sums += a * b, of 64 x 16 by 16 x 2N. Warp w has rows from 16w
// on. Its lane 4g + q has, in each four sums, columns 2q and 2q + 1 of eight, of rows g and g + 8.
template <Dtype kDtype, bool kTransposedA, bool kTransposedB, int N>
CAKE_DEVICE void wgmma(float (&sums)[N], u64 a, u64 b, u32 add = true) {
  if constexpr (kDtype == Dtype::kBf16) {
    CAKE_WGMMA_OF("bf16")
  } else {
    CAKE_WGMMA_OF("f16")
  }
}

// The same for codes, of 64 x 32 by 32 x 2N. Its sums keep about 14 bits.
template <int N>
CAKE_DEVICE void wgmma_e4m3(float (&sums)[N], u64 a, u64 b, u32 add) {
  static_assert(N == 16 || N == 32 || N == 64);
  if constexpr (N == 16) CAKE_WGMMA_E4M3(32);
  if constexpr (N == 32) CAKE_WGMMA_E4M3(64);
  if constexpr (N == 64) CAKE_WGMMA_E4M3(128);
}

}  // namespace cake::ptx
