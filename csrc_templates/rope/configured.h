// The form and options of this program, as its CUDA and CPU kernels see them.
#pragma once

#include "common/formats/format.h"
#include "config.h"
#include "rope/problem.h"

namespace cake::rope {

constexpr Dtype kDtype = dtype_named(config::dtype);
constexpr Form kForm{config::backward,
                     config::norms,
                     config::caches,
                     kDtype,
                     same(config::angles, "fp32") ? Dtype::kFp32 : kDtype,
                     config::interleaved,
                     config::per_column,
                     weight_named(config::weight, kDtype),
                     same(config::cache, "fp8")};
constexpr Dtype kAngleDtype = kForm.angle_dtype, kWeightDtype = kForm.weight.dtype;
constexpr bool kHasWeight = kForm.has_weight();
constexpr Format kCacheFormat = format_named("fp8_tensor");

using Element = Bits<kDtype>;
using AngleElement = Bits<kAngleDtype>;
using WeightElement = Bits<kWeightDtype>;
using CacheElement = If<kForm.fp8_cache, u8, Element>;

template <class Math>
using Norm = NormSteps<Math, Args, kHasWeight, config::round_before_weight>;

// A column becomes own * cos + partner * sin, with this sign on the sine.
CAKE_KERNEL_INLINE constexpr float sine_sign(bool is_second) {
  return is_second == config::backward ? -1.0f : 1.0f;
}

// Where a token's angles are. A position outside the tables has none, and rotates to NaN.
struct AngleRows {
  const AngleElement *cos, *sin;
  bool exist;

  static CAKE_KERNEL_INLINE AngleRows of(const Args& args, u32 position, Token token, u32 head) {
    const Token row = args.positions.data ? Token{0, position} : token;
    return {args.cos.at<AngleElement>(row, head), args.sin.at<AngleElement>(row, head),
            row.inner != Indices::kOutside};
  }
};

// Where a head goes in its cache; null for Q, and for a slot outside the cache.
CAKE_KERNEL_INLINE CacheElement* cached_head(const Args& args, const Stream& stream, u32 slot,
                                             u32 head) {
  if (!config::caches || !stream.cache.data || slot == Indices::kOutside) return nullptr;
  return stream.cache.at<CacheElement>(args.slot_index.split(slot), head);
}

CAKE_KERNEL_INLINE float cache_scale(const Stream& stream) {
  return kForm.fp8_cache && stream.scale ? *stream.scale : 1;
}

}  // namespace cake::rope
