// Reads what moe_rows.sort has found, for a grouped GEMM.
#pragma once

#include "common/binding/call.h"
#include "common/gemm/grouped.h"

namespace cake::gemm {

inline u32 expect_experts(const Tensor& tensor, i64 experts) {
  if (experts < 1 || experts > kMaxExperts) tensor.refuse_shape("1 to 4096 experts");
  return experts;
}

// (ends), or for a GEMM that gathers (ends, slots), once `args.order` has its experts and tokens.
// `ends` has one entry more than there are experts: a zero that a launch counts its tiles with.
inline void read_order(Call& call, bool gathers, GroupedArgs& args) {
  Order& order = args.order;
  order.ends = call.dense_input<int>(call.next("ends"), {kInt32}, order.experts + 1);
  args.counter = reinterpret_cast<u32*>(const_cast<int*>(order.ends)) + order.experts;
  order.rows = order.tokens;
  if (gathers) {
    const Tensor slots = call.next("slots");
    order.rows = slots.expect_at_most(30, 30).width();
    order.slots = call.dense_input<int>(slots, {kInt32}, order.rows);
  }
  if (order.tokens == 0 || order.rows == 0 || order.rows % order.tokens)
    fail("ValueError", "x must have rows, and slots one or more for each of them");
  order.per_token = FastDivisor::of(order.rows / order.tokens);
  args.mlp.tokens = args.size.m = order.rows;
}

}  // namespace cake::gemm
