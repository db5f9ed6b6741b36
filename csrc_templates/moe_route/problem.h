// What the kernels and the binding agree on.
#pragma once

#include "common/base.h"

namespace cake::moe_route {

constexpr u32 kMaxExperts = 4096;

struct Args {
  u32 tokens, experts, top_k, groups, top_groups;
  bool is_sigmoid, renormalizes;
  float scale;
  const void* logits;
  const float* bias;  // may be null
  const u8* padding;  // may be null; a token that it marks gets the id -1 and the weight 0
  int* ids;           // backward reads them
  float* weights;     // and here their gradient
  void* logits_grad;

  // The words that a token needs to work in: one for each expert, group and choice.
  CAKE_INLINE u32 scratch_words() const { return experts + groups + top_k; }
};

}  // namespace cake::moe_route
