// The vocabulary of kernels and bindings. NVRTC has no standard headers, so this includes none.
#pragma once

#ifdef __CUDACC__
#define CAKE_HOST_DEVICE __host__ __device__
#define CAKE_INLINE __host__ __device__ __forceinline__
#define CAKE_DEVICE __device__ __forceinline__
#else
#define CAKE_HOST_DEVICE
#define CAKE_INLINE inline __attribute__((always_inline))
#endif

namespace cake {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr int kWarpSize = 32;
constexpr double kLog2E = 1.4426950408889634;

template <class T>
CAKE_INLINE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
CAKE_INLINE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

// Their released names, which users' families may call.
template <class T>
CAKE_INLINE constexpr T lesser(T a, T b) {
  return min(a, b);
}
template <class T>
CAKE_INLINE constexpr T greater(T a, T b) {
  return max(a, b);
}

template <class T, class U>
CAKE_INLINE constexpr T ceil_div(T a, U b) {
  return (a + b - 1) / b;
}

template <class T, class U>
CAKE_INLINE constexpr T round_up(T a, U b) {
  return ceil_div(a, b) * b;
}

CAKE_INLINE constexpr bool is_power_of_two(int n) { return n > 0 && (n & (n - 1)) == 0; }

// Compares names, such as the value of an option.
CAKE_INLINE constexpr bool same(const char* a, const char* b) {
  int i = 0;
  while (a[i] && a[i] == b[i]) ++i;
  return a[i] == b[i];
}

template <class T>
struct Named {
  const char* name;
  T value;
};

// Not constexpr, so a kernel that gets here does not compile. In a binding it raises a ValueError.
[[noreturn]] CAKE_HOST_DEVICE void unknown_name(const char* kind, const char* name);

template <class T, int N>
CAKE_INLINE constexpr T look_up(const char* kind, const char* name, const Named<T> (&table)[N]) {
  for (const Named<T>& each : table) {
    if (same(each.name, name)) return each.value;
  }
  unknown_name(kind, name);
}

template <bool kCondition, class Then, class Else>
struct Choose {
  using Type = Then;
};
template <class Then, class Else>
struct Choose<false, Then, Else> {
  using Type = Else;
};
template <bool kCondition, class Then, class Else>
using If = typename Choose<kCondition, Then, Else>::Type;

// The floating-point types that tensors hold. Arithmetic is always on floats.
enum class Dtype { kBf16, kFp16, kFp32 };

CAKE_INLINE constexpr Dtype dtype_named(const char* name) {
  return look_up<Dtype>("dtype", name,
                        {{"bf16", Dtype::kBf16}, {"fp16", Dtype::kFp16}, {"fp32", Dtype::kFp32}});
}

CAKE_INLINE constexpr int bytes_of(Dtype dtype) { return dtype == Dtype::kFp32 ? 4 : 2; }

template <Dtype kDtype>
using Bits = If<kDtype == Dtype::kFp32, u32, u16>;

#ifdef __CUDACC__
CAKE_DEVICE u32 bits_of(float x) { return __float_as_uint(x); }
CAKE_DEVICE float float_from(u32 bits) { return __uint_as_float(bits); }
CAKE_DEVICE float fused_multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
CAKE_DEVICE float square_root(float x) { return sqrtf(x); }
#define CAKE_KERNEL_INLINE CAKE_DEVICE
#else
template <class To, class From>
CAKE_INLINE To bit_cast(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}
CAKE_INLINE u32 bits_of(float x) { return bit_cast<u32>(x); }
CAKE_INLINE float float_from(u32 bits) { return bit_cast<float>(bits); }
CAKE_INLINE float fused_multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
CAKE_INLINE float square_root(float x) { return __builtin_sqrtf(x); }
#define CAKE_KERNEL_INLINE CAKE_INLINE
#endif

// How well a call suits a tiled kernel. A program holds a kernel for each, and the binding picks
// the first that applies.
enum class Fit {
  kWhole,    // aligned, and no tile crosses an edge
  kAligned,  // every access is whole and naturally aligned, and the grid has one layer
  kAny,
};

// A CUDA launch's geometry.
struct BlockShape {
  int threads;
  int shared_bytes;
  int teams = 1;  // of that many threads each, along y
};

// CUtensorMap: the driver's description of a matrix for TMA.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

#ifdef __CUDACC__
// An instance puts the block's shape in the compiler's report, for `cake-jit show` to read.
template <int kThreads, int kSharedBytes>
__global__ void declare_block() {}
#endif

struct Grid {
  static constexpr u64 kMaxX = (1u << 31) - 1, kMaxYZ = 65535;

  u64 x, y = 1, z = 1;

  // One CTA a tile. CTAs start in order: down a band of `band` tile rows, across, and on to the
  // next band. Bands beyond y's limit spill into z. A few CTAs may lie below the last tile row.
  static CAKE_INLINE constexpr Grid of_tiles(u64 down, u64 across, u32 band) {
    const u64 bands = ceil_div(down, band), layers = ceil_div(bands, kMaxYZ);
    return {across * band, ceil_div(bands, layers), layers};
  }

#ifdef __CUDACC__
  // Only kAny looks at z, since even that shows in the time of the smallest calls.
  static CAKE_DEVICE u32 band_index(Fit fit) {
    return fit == Fit::kAny ? blockIdx.z * gridDim.y + blockIdx.y : blockIdx.y;
  }
  static CAKE_DEVICE u32 tile_row(Fit fit, u32 band) {
    return band_index(fit) * band + blockIdx.x % band;
  }
  static CAKE_DEVICE u32 tile_col(u32 band) { return blockIdx.x / band; }
#endif
};

}  // namespace cake
