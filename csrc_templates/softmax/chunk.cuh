// The 16 bytes of a row that a thread works on at once.
#pragma once

#include "softmax/formulas.h"

namespace cake::softmax {

constexpr int kInputs = 1 + config::backward;
constexpr int kChunkCols = kChunkBytes / sizeof(Element);
using Chunk = Run<kDtype, kChunkCols>;

// How many values it lies past a multiple of 16 bytes.
CAKE_DEVICE int misalignment(const Element* values) {
  return u64(values) % kChunkBytes / sizeof(Element);
}

CAKE_DEVICE Chunk filled(float value) {
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < kChunkCols / 2; ++i) chunk.set_pair(i, value);
  return chunk;
}

// The first `count` values of `chunk`, and then `rest`.
CAKE_DEVICE Chunk cut(Chunk chunk, int count, float rest) {
  constexpr int kPerWord = 4 / sizeof(Element);
  const u32 fill = filled(rest).word[0];
#pragma unroll
  for (int i = 0; i < Chunk::kWords; ++i) {
    u32& word = chunk.word[i];
    if (kPerWord == 2 && count == 2 * i + 1) word = __byte_perm(word, fill, 0x7610);
    if (count <= kPerWord * i) word = fill;
  }
  return chunk;
}

// What a column that is masked, or outside the row, is read as. It changes no reduction.
CAKE_DEVICE float padding(const Args& args) {
  return config::backward ? 0 : args.sign * -infinity();
}

// The same columns of each input.
struct Inputs {
  Chunk chunks[kInputs];

  template <class Partial, class Add>
  CAKE_DEVICE Partial fold(Partial partial, Add add) const {
#pragma unroll
    for (int i = 0; i < kChunkCols / 2; ++i) {
      const FloatPair value = chunks[0].pair(i), grad = chunks[kInputs - 1].pair(i);
      call(add, value.low, grad.low, partial);
      call(add, value.high, grad.high, partial);
    }
    return partial;
  }

  template <class Result>
  CAKE_DEVICE Chunk map(Result result) const {
    Chunk out;
#pragma unroll
    for (int i = 0; i < kChunkCols / 2; ++i) {
      const FloatPair value = chunks[0].pair(i), grad = chunks[kInputs - 1].pair(i);
      out.set_pair(i, {call(result, value.low, grad.low), call(result, value.high, grad.high)});
    }
    return out;
  }
};

}  // namespace cake::softmax
