// How a kernel reaches global memory, for each `Fit` of a call.
#pragma once

#include "common/ptx.cuh"

namespace cake {

using ptx::Words;

// Every access is whole and naturally aligned. A load may be given a cache policy.
template <Fit kFit>
struct GlobalMemory {
  template <int N, class... Policy>
  static CAKE_DEVICE Words<N> load(const u16* values, Policy... policy) {
    return ptx::load_read_only(reinterpret_cast<const Words<N>*>(values), policy...);
  }

  // Stores `v` if `room`, the bytes that are left in its row, is positive.
  template <int N>
  static CAKE_DEVICE void store(u8* to, Words<N> v, int room) {
    ptx::store_if(room > 0, to, v);
  }

  static CAKE_DEVICE void zero_word(u8* to) { *reinterpret_cast<u32*>(to) = 0; }
};

// An access may start anywhere, and a store may be cut short by the end of its row.
template <>
struct GlobalMemory<Fit::kAny> {
  template <int N, class... Policy>
  static CAKE_DEVICE Words<N> load(const u16* values, Policy... policy) {
    if (u64(values) % (4 * N) == 0) return GlobalMemory<Fit::kAligned>::load<N>(values, policy...);
    Words<N> v;
#pragma unroll
    for (int i = 0; i < N; ++i) v.word[i] = values[2 * i] | u32(values[2 * i + 1]) << 16;
    return v;
  }

  template <int N>
  static CAKE_DEVICE void store(u8* to, Words<N> v, int room) {
    if (room < 4 * N) {
      store_bytes(to, v, room);
    } else if (u64(to) % sizeof v == 0) {
      *reinterpret_cast<Words<N>*>(to) = v;
    } else {
      store_in_pieces(to, v);
    }
  }

  static CAKE_DEVICE void zero_word(u8* to) { to[0] = to[1] = to[2] = to[3] = 0; }

 private:
  template <int N>
  static CAKE_DEVICE void store_bytes(u8* to, Words<N> v, int count) {
#pragma unroll 1
    for (int byte = 0; byte < count; ++byte) {
      to[byte] = v.word[0];
#pragma unroll
      for (int i = 0; i < N; ++i) v.word[i] = __funnelshift_r(v.word[i], v.word[(i + 1) % N], 8);
    }
  }

  // Bytes up to a word boundary, whole words, then the rest.
  template <int N>
  static CAKE_DEVICE void store_in_pieces(u8* to, Words<N> v) {
    const u32 head = -u64(to) % 4, tail = 4 - head, last = v.word[N - 1] >> 8 * head;
    if (head & 1) *to = v.word[0];
    if (head & 2) *reinterpret_cast<u16*>(to + head % 2) = v.word[0] >> head % 2 * 8;
    to += head;
#pragma unroll
    for (int i = 1; i < N; ++i, to += 4) {
      *reinterpret_cast<u32*>(to) = __funnelshift_r(v.word[i - 1], v.word[i], 8 * head);
    }
    if (tail & 4) *reinterpret_cast<u32*>(to) = last;
    if (tail & 2) *reinterpret_cast<u16*>(to) = last;
    if (tail & 1) to[tail & 2] = last >> (tail & 2) * 8;
  }
};

}  // namespace cake
