// Rounds scaled values to codes on the GPU, with the instructions that kArch has.
#pragma once

#include "common/float_pair.cuh"
#include "common/formats/codes.h"

namespace cake {

using ptx::bf16x2;

// Each `encode` takes four values, and gives their codes with the first in the lowest bits.
template <int kArch>
struct E4M3 {
  static CAKE_DEVICE u32 encode(FloatPair first, FloatPair second) {
    if constexpr (kArch >= 890) {
      return ptx::round_to_e4m3x4(first.low, first.high, second.low, second.high);
    } else {
      return encode_e4m3(first.low) | encode_e4m3(first.high) << 8 | encode_e4m3(second.low) << 16 |
             encode_e4m3(second.high) << 24;
    }
  }

  static CAKE_DEVICE u32 encode(bf16x2 first, bf16x2 second) {
    return ptx::round_to_e4m3x4(first, second);  // from sm_89
  }

  template <int N>
  static CAKE_DEVICE ptx::Words<N> pack(const ptx::Words<N>& fours) {
    return fours;
  }
};

// Before Blackwell, `encode` leaves each code in a byte, and `pack` closes the gaps.
template <int kArch>
struct E2M1 {
  static CAKE_DEVICE u32 encode(FloatPair first, FloatPair second) {
    if constexpr (kArch >= 1000) {
      return ptx::round_to_e2m1x4(first.low, first.high, second.low, second.high);
    } else {
      return encode(round_to_odd(first), round_to_odd(second));
    }
  }

  static CAKE_DEVICE u32 encode(bf16x2 first, bf16x2 second) {
    if constexpr (kArch >= 1000) {
      return encode({ptx::low(first), ptx::high(first)}, {ptx::low(second), ptx::high(second)});
    } else {
      const u32 signs = __byte_perm(first, second, 0x7531) >> 4 & 0x08080808;
      return __byte_perm(magnitudes(first), magnitudes(second), 0x6420) | signs;
    }
  }

  static CAKE_DEVICE u16 pack(ptx::Words<1> four) { return join(four.word[0], 0); }

  template <int N>
  static CAKE_DEVICE ptx::Words<N / 2> pack(const ptx::Words<N>& fours) {
    ptx::Words<N / 2> result;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) result.word[i] = join(fours.word[2 * i], fours.word[2 * i + 1]);
    return result;
  }

 private:
  // Truncates, and sets the last bit if any was lost. Rounding that again is then like rounding
  // once.
  static CAKE_DEVICE bf16x2 round_to_odd(FloatPair x) {
    const u32 low = bits_of(x.low), high = bits_of(x.high);
    return __byte_perm(low, high, 0x7632) | __vminu2(__byte_perm(low, high, 0x5410), 0x10001);
  }

  // encode_e2m1 on both halves, where adding 128 rounds to an integer in the low byte.
  static CAKE_DEVICE u32 magnitudes(bf16x2 pair) {
    constexpr bf16x2 kHalf = 0x3F003F00, kOne = 0x3F803F80, kTwo = 0x40004000;
    const auto rounder = [](u32 plus) { return (0x4300 + plus) * 0x10001; };
    const auto least = ptx::min_ignoring_nan;
    const bf16x2 v = ptx::abs(pair);
    return least(
        least(ptx::multiply_add(v, kTwo, rounder(0)), ptx::multiply_add(v, kOne, rounder(2))),
        least(ptx::multiply_add(v, kHalf, rounder(4)), rounder(7)));
  }

  static CAKE_DEVICE u32 join(u32 first, u32 second) {
    if (kArch >= 1000) return __byte_perm(first, second, 0x5410);
    return __byte_perm(first, second, 0x6420) + __byte_perm(first, second, 0x7531) * 16;
  }
};

}  // namespace cake
