// The few neighbouring columns of a row that a thread works on at once.
#pragma once

#include "common/global_memory.cuh"
#include "common/held_rows/row.h"

namespace cake::held {

template <Dtype kDtype, int kCols>
struct Chunk : Run<kDtype, kCols> {
  using Element = Bits<kDtype>;

  // How many values it lies past a chunk's boundary.
  static CAKE_DEVICE int misalignment(const Element* values) {
    return u64(values) % sizeof(Chunk) / sizeof(Element);
  }

  static CAKE_DEVICE Chunk filled(float value) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kCols / 2; ++i) chunk.set_pair(i, value);
    return chunk;
  }

  // From a chunk's boundary. Zeros if there is no room.
  template <class... Policy>
  CAKE_DEVICE void load(const Element* from, int room, Policy... policy) {
    *this = {GlobalMemory<Fit::kAligned>::load_or_zero<kDtype, kCols>(from, room, policy...)};
  }

  CAKE_DEVICE void store(Element* to, int room) const {
    GlobalMemory<Fit::kAligned>::store(reinterpret_cast<u8*>(to), *this, room);
  }

  // Keeps the first `count` values, and makes the others `rest`.
  CAKE_DEVICE void cut(int count, float rest) {
    constexpr int kPerWord = 4 / sizeof(Element);
    const u32 fill = filled(rest).word[0];
#pragma unroll
    for (int i = 0; i < Chunk::kWords; ++i) {
      u32& word = this->word[i];
      if (kPerWord == 2 && count == 2 * i + 1) word = __byte_perm(word, fill, 0x7610);
      if (count <= kPerWord * i) word = fill;
    }
  }

  CAKE_DEVICE void keep_larger(const Chunk& other) {
#pragma unroll
    for (int i = 0; i < Chunk::kWords; ++i)
      this->word[i] = ptx::packed_max<kDtype>(this->word[i], other.word[i]);
  }

  CAKE_DEVICE float max() const {
    u32 top = this->word[0];
#pragma unroll
    for (int i = 1; i < Chunk::kWords; ++i) top = ptx::packed_max<kDtype>(top, this->word[i]);
    if (sizeof(Element) == 2) top = ptx::packed_max<kDtype>(top, top >> 16);
    return widen<kDtype>(top);
  }

  CAKE_DEVICE Element& operator[](int i) { return reinterpret_cast<Element*>(this->word)[i]; }
};

// The same columns of each input.
template <class Spec>
struct Inputs {
  static constexpr int kCols = chunk_cols(Spec::kDtype, Spec::kSecondDtype);
  using First = Chunk<Spec::kDtype, kCols>;
  using Second = Chunk<Spec::kSecondDtype, kCols>;

  First first;
  Second second;

  // Calls `body(i, chunk)` for each input.
  template <class Body>
  CAKE_DEVICE void for_each(Body body) {
    body(0, first);
    if constexpr (Spec::kInputs == 2) body(1, second);
  }

  static CAKE_DEVICE Inputs filled(float value) {
    return {First::filled(value), Second::filled(value)};
  }

  CAKE_DEVICE void keep_larger(const Inputs& other) {
    first.keep_larger(other.first);
    if constexpr (Spec::kInputs == 2) second.keep_larger(other.second);
  }

  CAKE_DEVICE Maxima maxima() const { return {first.max(), Spec::kInputs == 2 ? second.max() : 0}; }

  // The chunks start at `col`, in a row with `visible` columns.
  template <class Partial, class Add>
  CAKE_DEVICE Partial fold(Partial partial, Add add, int col, u32 visible) const {
    const auto counts = [=](int i) { return Spec::kPaddingIsNeutral || u32(col + i) < visible; };
#pragma unroll
    for (int i = 0; i < kCols; i += 2) {
      const FloatPair a = first.pair(i / 2), b = second_pair(i / 2);
      if (counts(i)) call<Spec>(add, a.low, b.low, partial);
      if (counts(i + 1)) call<Spec>(add, a.high, b.high, partial);
    }
    return partial;
  }

  template <class Result>
  CAKE_DEVICE First map(Result result) const {
    First out;
#pragma unroll
    for (int i = 0; i < kCols / 2; ++i) {
      const FloatPair a = first.pair(i), b = second_pair(i);
      out.set_pair(i, {call<Spec>(result, a.low, b.low), call<Spec>(result, a.high, b.high)});
    }
    return out;
  }

 private:
  CAKE_DEVICE FloatPair second_pair(int i) const {
    return Spec::kInputs == 2 ? second.pair(i) : FloatPair(0);
  }
};

}  // namespace cake::held
