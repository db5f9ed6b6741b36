// RMSNorm on the CPU, a group of columns at a time. The inner loops are written for the vectorizer.
#include <math.h>
#include <string.h>

#include "common/cpu_parallel.h"
#include "common/formats/encoders_cpu.h"
#include "rms_norm/configured.h"

namespace cake::rms_norm {
namespace {

using Step = Steps<CpuMath<kDtype>>;
using Encoder = CpuEncoder<kFormat, kDtype>;

// Some columns of a row.
struct Group {
  const Args& args;
  u32 row, col;
  int count = min(kGroupCols, args.cols - col);

  CAKE_INLINE Element* of(const StridedRows& rows) const { return rows.at<Element>(row, col); }

  CAKE_INLINE float weighted(int i, float value) const {
    const auto* const weights = static_cast<const WeightElement*>(args.weight) + col;
    return Step::weighted(args, value, kHasWeight ? widen<kWeightDtype>(weights[i]) : 1);
  }

  // What forward normalizes.
  CAKE_INLINE float input(int i) const {
    return Step::input(widen<kDtype>(of(args.x)[i]),
                       config::adds ? widen<kDtype>(of(args.residual)[i]) : 0);
  }
};

template <class Body>
CAKE_INLINE void for_each_group(const Args& args, u32 row, Body body) {
  for (u32 col = 0; col < args.cols; col += kGroupCols) body(Group{args, row, col});
}

// In the order that problem.h gives.
template <class Left, class Right>
float sum_products(const Args& args, u32 row, Left left, Right right) {
  float running[kWarpSize]{};
  for_each_group(args, row, [&](const Group group) {
    float a[kGroupCols + 1], b[kGroupCols + 1], terms[kGroupCols / 2];
    for (int i = 0; i < group.count; ++i) a[i] = left(group, i), b[i] = right(group, i);
    a[group.count] = b[group.count] = 0;
    const int pairs = ceil_div(group.count, 2);
    for (int i = 0; i < pairs; ++i)
      terms[i] = fused_multiply_add(a[2 * i + 1], b[2 * i + 1], a[2 * i] * b[2 * i]);
    running[group.col / kGroupCols % kWarpSize] += sum_pairwise(terms, pairs);
  });
  return sum_pairwise(running, kWarpSize);
}

// Pads the results with zeros to whole blocks.
void normalize(const Group group, float inverse, Element* __restrict y) {
  for (int i = 0; i < group.count; ++i) {
    y[i] = narrow<kDtype>(group.weighted(i, Step::normalized(group.input(i), inverse)));
  }
  memset(y + group.count, 0, (round_up(group.count, kBlock) - group.count) * sizeof(Element));
}

void write_sum(const Group group) {
  Element sum[kGroupCols];
  for (int i = 0; i < group.count; ++i) sum[i] = narrow<kDtype>(group.input(i));
  memcpy(group.of(group.args.sum), sum, group.count * sizeof(Element));
}

Encoder row_encoder(const Args& args, u32 row, float inverse) {
  if (kFormat.scope == Scope::kTensor) return Encoder(given_scale(args));
  Element amax = 0, y[kGroupCols];
  if (kFormat.scope == Scope::kRow) {
    for_each_group(args, row, [&](const Group group) {
      normalize(group, inverse, y);
      amax = max(amax, Encoder::maximum(y, group.count));
    });
  }
  return {amax, args.rule};
}

void forward(const Args& args, u32 row) {
  const auto input = [](const Group& group, int i) { return group.input(i); };
  const float inverse = inverse_rms(args, sum_products(args, row, input, input));
  const Encoder whole_row = row_encoder(args, row, inverse);
  if (kFormat.scope == Scope::kRow || (kFormat.scope == Scope::kTensor && row == 0)) {
    scales_of(args).put(row, 0, whole_row.scale(), kStore);
  }
  for_each_group(args, row, [&](const Group group) {
    Element y[kGroupCols];
    normalize(group, inverse, y);
    if (config::adds) write_sum(group);  // before the result, which may replace x
    u8* const codes = args.out.at<u8>(row, bytes_of_codes(kFormat, group.col));
    if constexpr (!kFormat.quantizes()) {
      memcpy(group.of(args.out), y, group.count * sizeof(Element));
    } else if constexpr (kBlock == 1) {
      whole_row.write(y, group.count, codes);
    } else {
      for (int i = 0; i < group.count; i += kBlock) {
        const Encoder encoder(Encoder::maximum(y + i, kBlock), args.rule, given_scale(args));
        scales_of(args).put(row, (group.col + i) / kBlock, encoder.scale(), kStore);
        encoder.write_block(y + i, group.count - i, codes + bytes_of_codes(kFormat, i));
      }
    }
  });
}

void backward(const Args& args, u32 row, float* __restrict part) {
  const auto x = [&](const Group& group, int i) { return widen<kDtype>(group.of(args.x)[i]); };
  const auto grad = [&](const Group& group, int i) {
    return widen<kDtype>(group.of(args.grad)[i]);
  };
  const auto behind_weight = [&](const Group& g, int i) { return g.weighted(i, grad(g, i)); };
  const float squares = sum_products(args, row, x, x);
  const float products = sum_products(args, row, x, behind_weight);
  const float inverse = inverse_rms(args, squares),
              share = products * inverse * inverse / args.cols;

  for_each_group(args, row, [&](const Group g) {
    Element result[kGroupCols];
    for (int i = 0; i < g.count; ++i) {
      const float sum_grad = config::adds ? widen<kDtype>(g.of(args.residual)[i]) : 0;
      result[i] = narrow<kDtype>((behind_weight(g, i) - x(g, i) * share) * inverse + sum_grad);
    }
    memcpy(g.of(args.out), result, g.count * sizeof(Element));
    for (int i = 0; part && i < g.count; ++i) {
      part[g.col + i] += grad(g, i) * Step::normalized(x(g, i), inverse);
    }
  });
}

// Each part takes a fixed share of the rows, so the number of threads changes no bit.
void backward_all(const Args& args, bool use_threads) {
  const i64 parts = args.workspace ? args.partials : args.rows;
  parallel_for(parts, use_threads, [&](i64 i) {
    float* const part = args.workspace ? args.workspace + i * args.cols : nullptr;
    if (part) memset(part, 0, args.cols * sizeof(float));
    for (u32 row = i * args.rows / parts; row < (i + 1) * args.rows / parts; ++row)
      backward(args, row, part);
  });
  parallel_for(args.workspace ? ceil_div(args.cols, kGroupCols) : 0, use_threads, [&](i64 index) {
    const Group group{args, 0, u32(index) * kGroupCols};
    float sums[kGroupCols]{};
    for (i64 part = 0; part < parts; ++part) {
      for (int i = 0; i < group.count; ++i)
        sums[i] += args.workspace[part * args.cols + group.col + i];
    }
    auto* const to = static_cast<WeightElement*>(args.weight_grad) + group.col;
    for (int i = 0; i < group.count; ++i) to[i] = narrow<kWeightDtype>(sums[i]);
  });
}

}  // namespace

CAKE_CPU_KERNEL(const Args& args, bool may_use_threads) {
  const bool use_threads = may_use_threads && i64(args.rows) * args.cols >= kLeastParallelElements;
  if constexpr (config::backward) {
    backward_all(args, use_threads);
  } else {
    if (const Scales scales = scales_of(args); kBlock > 1 && scales.has_padding()) {
      scales.zero_padding(0, 1, [](u8* word) { kStore(word, 0); });
    }
    parallel_for(args.rows, use_threads, [&](i64 row) { forward(args, row); });
  }
}

}  // namespace cake::rms_norm
