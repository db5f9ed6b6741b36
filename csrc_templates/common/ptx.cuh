// Named wrappers for the PTX that the kernels use. A `bf16x2` is two BF16 values in one register.
#pragma once

#include "common/base.h"

namespace cake::ptx {

using bf16x2 = u32;

// Arithmetic

CAKE_DEVICE float exp2_approx(float x) {  // flushes subnormal results
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

CAKE_DEVICE float log2_approx(float x) {  // `__log2f` spends three instructions on subnormals
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

CAKE_DEVICE float reciprocal_approx(float x) {  // flushes subnormal results
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

CAKE_DEVICE float fma_saturated(float a, float b, float c) {  // clamps to [0, 1]; NaN gives 0
  asm("fma.rn.sat.f32 %0, %0, %1, %2;" : "+f"(a) : "f"(b), "f"(c));
  return a;
}

CAKE_DEVICE float min_keeping_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

CAKE_DEVICE float max_keeping_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Of each value in a word, which holds two unless they are FP32. It drops a NaN.
template <Dtype kDtype>
CAKE_DEVICE u32 packed_max(u32 a, u32 b) {
  if constexpr (kDtype == Dtype::kFp32) return bits_of(fmaxf(float_from(a), float_from(b)));
  if constexpr (kDtype == Dtype::kBf16) asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  if constexpr (kDtype == Dtype::kFp16) asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Two floats in a 64-bit register. The arithmetic is from sm_100.
CAKE_DEVICE u64 pack(float low, float high) {
  u64 pair;
  asm("mov.b64 %0, {%1, %2};" : "=l"(pair) : "f"(low), "f"(high));
  return pair;
}

CAKE_DEVICE u64 multiply_f32x2(u64 a, u64 b) {
  asm("mul.rn.f32x2 %0, %0, %1;" : "+l"(a) : "l"(b));
  return a;
}

CAKE_DEVICE u64 subtract_f32x2(u64 a, u64 b) {
  asm("sub.rn.f32x2 %0, %0, %1;" : "+l"(a) : "l"(b));
  return a;
}

CAKE_DEVICE u64 multiply_add_f32x2(u64 a, u64 b, u64 c) {
  asm("fma.rn.f32x2 %0, %0, %1, %2;" : "+l"(a) : "l"(b), "l"(c));
  return a;
}

CAKE_DEVICE float low(bf16x2 pair) { return float_from(pair << 16); }
CAKE_DEVICE float high(bf16x2 pair) { return float_from(pair & 0xFFFF0000); }
CAKE_DEVICE bf16x2 swap_halves(bf16x2 pair) { return __byte_perm(pair, 0, 0x1032); }

CAKE_DEVICE bf16x2 round_to_bf16x2(float low, float high) {
  bf16x2 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

CAKE_DEVICE float widen_f16(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

CAKE_DEVICE u32 round_to_f16x2(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

CAKE_DEVICE bf16x2 multiply_add(bf16x2 a, bf16x2 b, bf16x2 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

CAKE_DEVICE bf16x2 multiply(bf16x2 a, bf16x2 b) { return multiply_add(a, b, 0x80008000); }  // + -0

CAKE_DEVICE bf16x2 magnitude(bf16x2 pair) { return pair & 0x7FFF7FFF; }

CAKE_DEVICE bf16x2 abs(bf16x2 pair) {
  asm("abs.bf16x2 %0, %0;" : "+r"(pair));
  return pair;
}

CAKE_DEVICE bf16x2 min_ignoring_nan(bf16x2 a, bf16x2 b) {
  asm("min.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// The larger magnitude in each half, or NaN if either is. The result's signs mean nothing.
template <int kArch>
CAKE_DEVICE bf16x2 max_magnitude(bf16x2 a, bf16x2 b) {
  if constexpr (kArch >= 860) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(a) : "r"(magnitude(a)), "r"(magnitude(b)));
  }
  return a;
}

// Four codes, the first in the lowest byte. From sm_89.
CAKE_DEVICE u32 round_to_e4m3x4(float a, float b, float c, float d) {
  u32 codes;
  asm("{ .reg .b16 first, second;\n"
      "cvt.rn.satfinite.e4m3x2.f32 first, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 second, %4, %3;\n"
      "mov.b32 %0, {first, second}; }"
      : "=r"(codes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return codes;
}

CAKE_DEVICE u32 round_to_e4m3x4(bf16x2 first, bf16x2 second) {
#if __CUDA_ARCH__ >= 1000 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1301
  u32 codes;
  asm("{ .reg .b16 first, second;\n"
      "cvt.rn.satfinite.e4m3x2.bf16x2 first, %1;\n"
      "cvt.rn.satfinite.e4m3x2.bf16x2 second, %2;\n"
      "mov.b32 %0, {first, second}; }"
      : "=r"(codes)
      : "r"(first), "r"(second));
  return codes;
#else
  return round_to_e4m3x4(low(first), high(first), low(second), high(second));
#endif
}

CAKE_DEVICE u32 widen_e4m3x2_to_f16x2(u16 codes) {  // from sm_89
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
  return halves;
}

CAKE_DEVICE float widen_e4m3(u32 code) { return widen_f16(widen_e4m3x2_to_f16x2(code)); }

// Four codes in the low half, the first in the lowest bits. Blackwell and later.
CAKE_DEVICE u32 round_to_e2m1x4(float a, float b, float c, float d) {
  u32 codes;
  asm("{ .reg .b8 first, second, zero;\n"
      "cvt.rn.satfinite.e2m1x2.f32 first, %2, %1;\n"
      "cvt.rn.satfinite.e2m1x2.f32 second, %4, %3;\n"
      "cvt.u8.u32 zero, 0;\n"
      "mov.b32 %0, {first, second, zero, zero}; }"
      : "=r"(codes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return codes;
}

// Programmatic dependent launch, from sm_90

// Until the kernel before this one in the stream has ended, and its writes are visible.
CAKE_DEVICE void griddepcontrol_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, once every CTA has come this far.
CAKE_DEVICE void griddepcontrol_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Memory

// What one thread loads or stores at once.
template <int N>
struct alignas(4 * N < 16 ? 4 * N : 16) Words {
  u32 word[N];
};

// How long the L2 keeps the lines that an access brings in. Without a hint, the bits are not used.
template <bool kHasHint>
struct CachePolicy {
  u64 bits = 0;
};

template <bool kHasHint = true>
CAKE_DEVICE CachePolicy<kHasHint> evict_first_if(bool first) {
  if (!kHasHint) return {};
  u64 early, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(early));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return {first ? early : normal};
}

enum class Access {
  kReadWrite,  // coherent, so the kernel may work in place; never delayed past a store or a barrier
  kReadOnly,   // non-coherent, so no thread may write the data while the kernel runs
  kReadOnce,   // non-coherent, and not kept in the L1
};

// A load in each width, with a hint and without. `a`, `b` and `c` number the operands after its
// words. No form may have an operand to spare: even an unused one changes ptxas's schedule.
// clang-format off
#define CAKE_EACH_WIDTH(LOAD, opcode, out)                                                        \
  static_assert(kBytes == 2 || kBytes == 4 || kBytes == 8 || kBytes == 16);                       \
  if constexpr (kBytes == 2) { LOAD(opcode, ".u16 %0", "%1", "%2", "%3", out(v.word[0])) }        \
  if constexpr (kBytes == 4) { LOAD(opcode, ".b32 %0", "%1", "%2", "%3", out(v.word[0])) }        \
  if constexpr (kBytes == 8) {                                                                    \
    LOAD(opcode, ".v2.b32 {%0, %1}", "%2", "%3", "%4", out(v.word[0]), out(v.word[1])) }          \
  if constexpr (kBytes == 16) {                                                                   \
    LOAD(opcode, ".v4.b32 {%0, %1, %2, %3}", "%4", "%5", "%6",                                    \
         out(v.word[0]), out(v.word[1]), out(v.word[2]), out(v.word[3])) }
#define CAKE_LOAD(opcode, words, a, b, c, ...)                                                    \
  if constexpr (kHasHint) asm volatile(opcode ".L2::cache_hint" words ", [" a "], " b ";"         \
                                       : __VA_ARGS__ : "l"(address), "l"(policy.bits));           \
  else asm volatile(opcode words ", [" a "];" : __VA_ARGS__ : "l"(address));
#define CAKE_IF(live, instruction) "{ .reg .pred p; setp.ne.b32 p, " live ", 0; @p " instruction "; }"
#define CAKE_LOAD_IF(opcode, words, a, b, c, ...)                                                 \
  if constexpr (kHasHint) asm volatile(CAKE_IF(a, opcode ".L2::cache_hint" words ", [" b "], " c) \
                                       : __VA_ARGS__ : "r"(+live), "l"(address), "l"(policy.bits)); \
  else asm volatile(CAKE_IF(a, opcode words ", [" b "]") : __VA_ARGS__ : "r"(+live), "l"(address));
#define CAKE_STORE(type, words, ...)                                                              \
  asm volatile(CAKE_IF("%0", "st.global" type " [%1], " words)                                    \
               :: "r"(+live), "l"(address), __VA_ARGS__)
// clang-format on

// Zeros unless `live`. Written as an `if`, a load's first use is made conditional too, and the next
// loads then wait for it.
template <Access kAccess, int kBytes, bool kHasHint = false>
CAKE_DEVICE auto load_if(bool live, const void* address, CachePolicy<kHasHint> policy = {}) {
  Words<ceil_div(kBytes, 4)> v{};
  if constexpr (kAccess == Access::kReadWrite) {
    CAKE_EACH_WIDTH(CAKE_LOAD_IF, "ld.global", "+r")
  } else if constexpr (kAccess == Access::kReadOnly) {
    CAKE_EACH_WIDTH(CAKE_LOAD_IF, "ld.global.nc", "+r")
  } else {
    CAKE_EACH_WIDTH(CAKE_LOAD_IF, "ld.global.nc.L1::no_allocate.L2::256B", "+r")
  }
  return v;
}

template <int kBytes, bool kHasHint = false>
CAKE_DEVICE auto load_read_only(const void* address, CachePolicy<kHasHint> policy = {}) {
  Words<kBytes / 4> v;
  CAKE_EACH_WIDTH(CAKE_LOAD, "ld.global.nc", "=r")
  return v;
}

// An `if` would become a branch, which the scheduler does not work across.
template <int N>
CAKE_DEVICE void store_if(bool live, void* address, Words<N> v) {
  const u32* const w = v.word;
  static_assert(N == 1 || N == 2 || N == 4);
  if constexpr (N == 1) CAKE_STORE(".b32", "%2", "r"(w[0]));
  if constexpr (N == 2) CAKE_STORE(".v2.b32", "{%2, %3}", "r"(w[0]), "r"(w[1]));
  if constexpr (N == 4)
    CAKE_STORE(".v4.b32", "{%2, %3, %4, %5}", "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
}

CAKE_DEVICE void store_if(bool live, void* address, u16 half) {
  CAKE_STORE(".b16", "%2", "h"(half));
}

CAKE_DEVICE void store_if(bool live, void* address, u8 byte) {
  CAKE_STORE(".b8", "%2", "r"(+byte));
}

CAKE_DEVICE void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

CAKE_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Whole, aligned runs of 16 bytes, for one thread to ask for.
CAKE_DEVICE void prefetch_to_l2(const void* start, u32 bytes, CachePolicy<true> policy) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(start),
               "r"(bytes), "l"(policy.bits));
#else
#pragma unroll 1
  for (u32 i = 0; i < bytes; i += 128) prefetch_to_l2(static_cast<const u8*>(start) + i);
#endif
}

// Tensor cores

// Reads four 8 x 8 matrices of 16-bit values from shared memory. Lane 8m + r gives the address of
// row r of matrix m. Lane 4c + q receives rows 2q and 2q + 1 of column c, one word a matrix.
CAKE_DEVICE Words<4> ldmatrix_x4_trans(const void* row) {
  Words<4> v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "r"(u32(__cvta_generic_to_shared(row)))
               : "memory");
  return v;
}

// Transposes an 8 x 8 matrix of 16-bit values. Lane 4r + q holds columns 2q and 2q + 1 of row r.
CAKE_DEVICE u32 movmatrix_trans(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// sum += a * b, of 16 x 16 by 16 x 8. Lane 4g + q holds rows g and g + 8 of a and of the sum, and
// column g of b. Its columns of the sum are 2q and 2q + 1.
template <Dtype kDtype>
CAKE_DEVICE void mma_m16n8k16(float (&sum)[4], Words<4> a, Words<2> b) {
#define CAKE_MMA(type)                                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                            \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"            \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                          \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b.word[0]), \
        "r"(b.word[1]))
  if constexpr (kDtype == Dtype::kBf16) {
    CAKE_MMA("bf16");
  } else {
    CAKE_MMA("f16");
  }
}

}  // namespace cake::ptx

namespace cake {

// A `PdlKernel` begins with this: under a condition, read-only loads get hoisted above it. The wait
// comes first, since the next kernel may read, before its own wait, what earlier ones wrote.
CAKE_DEVICE void wait_for_previous_kernel() {
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
}

}  // namespace cake
