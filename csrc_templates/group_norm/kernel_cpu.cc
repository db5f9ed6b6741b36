// GroupNorm on the CPU, with one group of one sample a task. Its sums are in float64.
#include "common/rows/sums_cpu.h"
#include "group_norm/formulas.h"

namespace cake::group_norm {
namespace {

constexpr u32 kBlockChannels = 64;

struct WidePair {
  double first, second;
};

// Up to kBlockChannels of a group. In either layout, the inner loops go along memory.
struct Block {
  const Args& args;
  u32 sample, first_channel, channels;

  // Adds up `terms(x, grad)` for each channel.
  template <class Terms>
  CAKE_INLINE void sum(WidePair (&sums)[kBlockChannels], Terms terms) const {
    for (u32 i = 0; i < channels; ++i) sums[i] = {};
    for_each_line([&](u32 line, const Element* x, const Element* grad, Element*, size_t count) {
      if (args.shape.channels_last) {
        for (size_t i = 0; i < count; ++i) {
          const WidePair each = terms(widen<kDtype>(x[i]), widen<kDtype>(grad[i]));
          sums[i].first += each.first, sums[i].second += each.second;
        }
        return;
      }
      double first = 0, second = 0;
#pragma omp simd reduction(+ : first, second)
      for (size_t i = 0; i < count; ++i) {
        first += terms(widen<kDtype>(x[i]), widen<kDtype>(grad[i])).first;
        second += terms(widen<kDtype>(x[i]), widen<kDtype>(grad[i])).second;
      }
      sums[line] = {first, second};
    });
  }

  template <class AffineOf>
  CAKE_INLINE void write(AffineOf affine_of) const {
    Affine affine[kBlockChannels];
    for (u32 i = 0; i < channels; ++i) affine[i] = affine_of(first_channel + i);
    for_each_line([&](u32 line, const Element* x, const Element* grad, Element* out, size_t count) {
      if (args.shape.channels_last) {
        for (size_t i = 0; i < count; ++i)
          out[i] = narrow<kDtype>(affine[i](widen<kDtype>(x[i]), widen<kDtype>(grad[i])));
        return;
      }
      const Affine own = affine[line];
      for (size_t i = 0; i < count; ++i)
        out[i] = narrow<kDtype>(own(widen<kDtype>(x[i]), widen<kDtype>(grad[i])));
    });
  }

  // A line is a position with channels last, and otherwise a channel. Forward's `grad` is x.
  template <class Body>
  CAKE_INLINE void for_each_line(Body body) const {
    const Shape& shape = args.shape;
    const bool is_last = shape.channels_last;
    for (u32 line = 0; line < (is_last ? shape.positions : channels); ++line) {
      const u64 offset = is_last ? shape.offset(sample, first_channel, line)
                                 : shape.offset(sample, first_channel + line, 0);
      body(line, static_cast<const Element*>(args.x) + offset,
           static_cast<const Element*>(kBackward ? args.grad : args.x) + offset,
           static_cast<Element*>(args.out) + offset, is_last ? channels : shape.positions);
    }
  }
};

class Group {
 public:
  Group(const Args& args, u32 index)
      : args_(args),
        index_(index),
        sample_(index / args.shape.groups),
        count_(double(args.shape.group_channels()) * args.shape.positions) {}

  void forward() const {
    const auto as_they_are = [](u32, WidePair sums) { return sums; };
    const WidePair of_x = sum([](float x, float) { return WidePair{x, 0}; }, as_they_are);
    const float center = of_x.first / count_;
    const auto moments = [=](float x, float) {
      const double centered = x - center;
      return WidePair{centered, centered * centered};
    };
    const WidePair sums = sum(moments, as_they_are);
    const Stats stats = args_.stats[index_] =
        stats_of({float(count_), center, float(sums.first), float(sums.second)}, args_.eps);
    write([&](u32 channel) {
      return Affine::of_forward(stats, weight(channel), vector_at(args_, args_.bias, channel, 0));
    });
  }

  void backward() const {
    const Stats stats = args_.stats[index_];
    const auto terms = [=](float x, float grad) { return WidePair{grad, grad * (x - stats.mean)}; };
    const WidePair sums = sum(terms, [&](u32 channel, WidePair own) {
      const float bias_grad = own.first, weight_grad = weight_grad_of(stats, own.first, own.second);
      if (args_.channel_sums) {
        float* const to = args_.channel_sums + u64(sample_) * 2 * args_.shape.channels + channel;
        to[0] = weight_grad, to[args_.shape.channels] = bias_grad;
      }
      return WidePair{bias_grad * weight(channel), weight_grad * weight(channel)};
    });
    write([&](u32 channel) {
      return Affine::of_backward(stats, weight(channel), sums.first / count_, sums.second / count_);
    });
  }

 private:
  // Adds up `share_of(channel, its sums of terms)`.
  template <class Terms, class ShareOf>
  CAKE_INLINE WidePair sum(Terms terms, ShareOf share_of) const {
    WidePair total{};
    for_each_block([&](const Block& block) {
      WidePair sums[kBlockChannels];
      block.sum(sums, terms);
      for (u32 i = 0; i < block.channels; ++i) {
        const WidePair share = share_of(block.first_channel + i, sums[i]);
        total.first += share.first, total.second += share.second;
      }
    });
    return total;
  }

  template <class AffineOf>
  CAKE_INLINE void write(AffineOf affine_of) const {
    for_each_block([&](const Block& block) { block.write(affine_of); });
  }

  template <class Body>
  CAKE_INLINE void for_each_block(Body body) const {
    const u32 width = args_.shape.group_channels(), first = index_ % args_.shape.groups * width;
    for (u32 i = 0; i < width; i += kBlockChannels)
      body(Block{args_, sample_, first + i, min(kBlockChannels, width - i)});
  }

  float weight(u32 channel) const { return vector_at(args_, args_.weight, channel, 1); }

  const Args& args_;
  const u32 index_, sample_;
  const double count_;
};

}  // namespace

CAKE_CPU_KERNEL(const Args& args, bool may_use_threads) {
  const u64 elements = args.shape.elements();
  const u32 samples = elements ? args.shape.samples : 0;
  const bool use_threads = may_use_threads && elements >= kLeastParallelElements;
  parallel_for(samples * args.shape.groups, use_threads, [&](i64 index) {
    if constexpr (kBackward) Group(args, index).backward();
    if constexpr (!kBackward) Group(args, index).forward();
  });
  if constexpr (kBackward) {
    const PartialSums sums = args.vector_grads(samples);
    if (args.fp32_vectors) return add_partial_sums<Dtype::kFp32>(sums, use_threads);
    add_partial_sums<kDtype>(sums, use_threads);
  }
}

}  // namespace cake::group_norm
