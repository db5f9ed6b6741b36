// The CTA or the cluster that owns a row, and the reductions across it.
#pragma once

#include "common/rows/exchange.cuh"
#include "divergence/rows.cuh"

namespace cake::divergence {

[[maybe_unused]] constexpr int kWarps = kThreads / kWarpSize;

CAKE_DEVICE Moments across_warp(const Args& args, Moments own) {
  Pair max = own.max;
  Lanes<>::reduce([](float a, float b) { return fmaxf(a, b); }, max.student, max.teacher);
  own = own.below(args, max);
  Lanes<>::reduce(Plus(), own.mass.student, own.mass.teacher, own.q_log_q);
  if (!has_second_pass(kKind)) own.cross = Lanes<>::sum(own.cross);
  return own;
}

CAKE_DEVICE Terms across_warp(Terms own) {
  Lanes<>::reduce(Plus(), own.mean, own.rest);
  return own;
}

// Every thread calls each `total` once. All get the moments, and the first thread the terms.
struct CtaOwner {
  static constexpr int kCtas = 1;

  static CAKE_DEVICE void open() {}

  static CAKE_DEVICE Moments total(const Args& args, Moments own) {
    __shared__ Moments slots[kWarps];
    return row_reduce<Cta<kThreads>>(own, Moments::of_nothing(), slots,
                                     [&](auto, Moments each) { return across_warp(args, each); });
  }

  static CAKE_DEVICE Terms total(Terms own) {
    __shared__ Terms slots[kWarps];
    return row_reduce<Cta<kThreads>>(own, {}, slots,
                                     [](auto, Terms each) { return across_warp(each); });
  }
};

// Each warp posts its part straight to the CTAs that need it, where a lane takes it. A CTA has
// collected all that is posted to it before it exits.
template <int kSize>
class ClusterOwner {
 public:
  static constexpr int kCtas = kSize;

  static CAKE_DEVICE void open() { Exchange::open(); }

  static CAKE_DEVICE Moments total(const Args& args, Moments own) {
    struct alignas(16) Slot : Moments {};
    __shared__ Slot slots[kParts];
    own = across_warp(args, own);
    Exchange::wait_until_open();
    if (Slot& slot = slots[part()]; lane() < kCtas) {
      Exchange::post(0, lane(), &slot.max.student,
                     {own.max.student, own.max.teacher, own.mass.student, own.mass.teacher});
      Exchange::post(0, lane(), &slot.cross, {own.cross, own.q_log_q});
    }
    Exchange::collect(0, kParts * sizeof(Moments) / sizeof(float));
    return across_warp(args, lane() < kParts ? Moments(slots[lane()]) : Moments::of_nothing());
  }

  static CAKE_DEVICE Terms total(Terms own) {
    __shared__ Terms slots[kParts];
    own = across_warp(own);
    if (lane() == 0) Exchange::post(1, 0, &slots[part()].mean, {own.mean, own.rest});
    if (part() > 0) return own;
    Exchange::collect(1, kParts * sizeof(Terms) / sizeof(float));
    return across_warp(lane() < kParts ? slots[lane()] : Terms{});
  }

 private:
  using Exchange = ClusterExchange<2>;
  static constexpr int kParts = kCtas * kWarps;
  static_assert(kParts <= kWarpSize);

  static CAKE_DEVICE u32 lane() { return threadIdx.x % kWarpSize; }
  static CAKE_DEVICE u32 part() { return blockIdx.x % kCtas * kWarps + threadIdx.x / kWarpSize; }
};

}  // namespace cake::divergence
