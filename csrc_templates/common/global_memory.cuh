// How a kernel reaches global memory, for each `Fit` of a call.
#pragma once

#include "common/run.cuh"

namespace cake {

// Stores the bytes of `v` whose bits are set in `mask`.
template <int N>
CAKE_DEVICE void store_some_bytes(u8* to, Words<N> v, u32 mask) {
#pragma unroll 1
  for (; mask; mask >>= 1, ++to) {
    if (mask & 1) *to = v.word[0];
#pragma unroll
    for (int i = 0; i < N; ++i) v.word[i] = __funnelshift_r(v.word[i], v.word[(i + 1) % N], 8);
  }
}

// Every access is whole and naturally aligned. `room` is what is left of the row: values for a
// load, and bytes for a store. A load may be given a cache policy.
template <Fit kFit, Access kAccess = Access::kReadOnly>
struct GlobalMemory {
  // The caller keeps a load inside its row.
  template <Dtype kDtype, int N, class... Policy>
  static CAKE_DEVICE Run<kDtype, N> load(const Bits<kDtype>* values, int, Policy... policy) {
    if constexpr (kAccess == Access::kReadWrite) {
      return load_or_zero<kDtype, N>(values, N, policy...);
    } else if constexpr (sizeof(Run<kDtype, N>) > 16) {
      const auto first = load<kDtype, N / 2>(values, N, policy...);
      return join(first, load<kDtype, N / 2>(values + N / 2, N, policy...));
    } else {
      return {ptx::load_read_only<sizeof(Run<kDtype, N>)>(values, policy...)};
    }
  }

  // Zeros if there is no room.
  template <Dtype kDtype, int N, class... Policy>
  static CAKE_DEVICE Run<kDtype, N> load_or_zero(const Bits<kDtype>* values, int room,
                                                 Policy... policy) {
    if constexpr (sizeof(Run<kDtype, N>) > 16) {
      const auto first = load_or_zero<kDtype, N / 2>(values, room, policy...);
      return join(first, load_or_zero<kDtype, N / 2>(values + N / 2, room, policy...));
    } else {
      return {
          ptx::load_if<Access::kReadWrite, sizeof(Run<kDtype, N>)>(room > 0, values, policy...)};
    }
  }

  template <int N>
  static CAKE_DEVICE void store(u8* to, Words<N> v, int room) {
    if constexpr (N > 4) {
#pragma unroll
      for (int i = 0; i < N; i += 4)
        store(to + 4 * i, Words<4>{v.word[i], v.word[i + 1], v.word[i + 2], v.word[i + 3]}, room);
    } else {
      ptx::store_if(room > 0, to, v);
    }
  }

  static CAKE_DEVICE void store(u8* to, u16 half, int room) { ptx::store_if(room > 0, to, half); }

  // As store_some_bytes, in whole words where it can.
  template <int N>
  static CAKE_DEVICE void store_some(u8* to, Words<N> v, u32 mask) {
#pragma unroll
    for (int i = 0; i < N; ++i, to += 4, mask >>= 4) {
      ptx::store_if(mask % 16 == 15, to, Words<1>{v.word[i]});
      if (mask % 16 != 15) store_some_bytes(to, Words<1>{v.word[i]}, mask % 16);
    }
  }

  static CAKE_DEVICE void zero_word(u8* to) { *reinterpret_cast<u32*>(to) = 0; }
};

// A thread's values are kStep apart, and are reached one by one. Those past the row's end are zero.
// With a step of a warp or more, accesses coalesce at any alignment.
template <int kStep, Access kAccess = Access::kReadOnly>
struct SpreadMemory {
  template <Dtype kDtype, int N, class... Policy>
  static CAKE_DEVICE Run<kDtype, N> load(const Bits<kDtype>* values, int room, Policy...) {
    constexpr int kPerWord = 4 / bytes_of(kDtype);
    Run<kDtype, N> run;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const u32 value =
          ptx::load_if<kAccess, sizeof *values>(i * kStep < room, values + i * kStep).word[0];
      run.word[i / kPerWord] = i % kPerWord ? __byte_perm(run.word[i / 2], value, 0x5410) : value;
    }
    return run;
  }

  template <Dtype kDtype, int N>
  static CAKE_DEVICE void store(u8* to, Run<kDtype, N> run, int room) {
    constexpr int kPerWord = 4 / bytes_of(kDtype), kBytes = kStep * bytes_of(kDtype);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Bits<kDtype> value = run.word[i / kPerWord] >> i % kPerWord * 16;
      if (i * kBytes < room) *reinterpret_cast<Bits<kDtype>*>(to + i * kBytes) = value;
    }
  }
};

// An access may start anywhere, and may be cut short by the end of its row.
template <Access kAccess>
struct GlobalMemory<Fit::kAny, kAccess> {
  template <Dtype kDtype, int N, class... Policy>
  static CAKE_DEVICE Run<kDtype, N> load(const Bits<kDtype>* values, int room, Policy... policy) {
    if (room < N || u64(values) % alignof(Run<kDtype, N>) != 0) {
      return SpreadMemory<1, kAccess>::template load<kDtype, N>(values, room);
    }
    return GlobalMemory<Fit::kAligned, kAccess>::template load<kDtype, N>(values, room, policy...);
  }

  template <Dtype kDtype, int N, class... Policy>
  static CAKE_DEVICE Run<kDtype, N> load_or_zero(const Bits<kDtype>* values, int room,
                                                 Policy... policy) {
    return load<kDtype, N>(values, room, policy...);
  }

  template <int N>
  static CAKE_DEVICE void store(u8* to, Words<N> v, int room) {
    if (room < 4 * N) {
      store_some_bytes(to, v, (1u << max(room, 0)) - 1);
    } else if (u64(to) % alignof(Words<N>) == 0) {
      *reinterpret_cast<Words<N>*>(to) = v;
    } else {
      store_in_pieces(to, v);
    }
  }

  static CAKE_DEVICE void store(u8* to, u16 half, int room) {
    store(to, Words<1>{half}, min(room, 2));
  }

  template <int N>
  static CAKE_DEVICE void store_some(u8* to, Words<N> v, u32 mask) {
    store_some_bytes(to, v, mask);
  }

  static CAKE_DEVICE void zero_word(u8* to) { to[0] = to[1] = to[2] = to[3] = 0; }

 private:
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
