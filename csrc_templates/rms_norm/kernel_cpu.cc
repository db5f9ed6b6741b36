// The norms on the CPU, a run of columns at a time. The inner loops are written for the vectorizer.
#include <string.h>

#include "common/formats/encoders_cpu.h"
#include "common/rows/sums_cpu.h"
#include "rms_norm/configured.h"

namespace cake::rms_norm {
namespace {

using Step = Steps<CpuMath<kDtype>>;
using Encoder = CpuEncoder<kFormat, kDtype>;

constexpr u32 kRunCols = 256;

class Row {
 public:
  Row(const Args& args, u32 index) : args_(args), index_(index) {}

  void forward() {
    find_center();
    inverse_ = Step::inverse_rms(args_, sum_of_squares());
    const Encoder whole_row = row_encoder();
    if (kFormat.scope == Scope::kRow || (kFormat.scope == Scope::kTensor && index_ == 0)) {
      scales_of(args_).put(index_, 0, whole_row.scale(), kStore);
    }
    for_each_run([&](i64 first, int count) {
      Element y[kRunCols];
      normalize(first, count, y);
      if (config::adds) write_sum(first, count);  // before the result, which may replace x
      write(first, count, y, whole_row);
    });
  }

  // `parts` has the sums of the weight's gradient, and then of the bias's.
  void backward(float* __restrict parts) {
    find_center();
    const auto value = [&](i64 col) { return Step::centered(input(col), center_); };
    const auto behind = [&](i64 col) { return Step::weighted(args_, grad(col), weight(col)); };
    const float inverse = Step::inverse_rms(args_, sum_of_squares());
    const Step::RowTerms terms{
        center_, inverse, kForm.centers() ? sum(behind) / args_.cols : 0,
        sum_products(args_.cols, value, behind) * inverse * inverse / args_.cols};

    for_each_run([&](i64 first, int count) {
      Element x_grad[kRunCols], gate_grad[kRunCols];
      float weight_terms[kRunCols];
      for (int i = 0; i < count; ++i) {
        const i64 col = first + i;
        const auto found = Step::gradients(args_, terms, widen<kDtype>(x_[col]), other(col),
                                           weight(col), widen<kDtype>(grad_[col]));
        x_grad[i] = narrow<kDtype>(found.x);
        if (kGated) gate_grad[i] = narrow<kDtype>(found.gate);
        weight_terms[i] = grad(col) * found.weight_factor;
      }
      store(args_.out, first, count, x_grad);
      if (kGated) store(args_.other_out, first, count, gate_grad);
      for (int i = 0; kHasWeight && parts && i < count; ++i) parts[first + i] += weight_terms[i];
      for (int i = 0; kHasBias && parts && i < count; ++i)
        parts[kHasWeight * args_.width() + first + i] += grad(first + i);
    });
  }

 private:
  template <class Body>
  CAKE_INLINE void for_each_run(Body body) const {
    for (i64 first = 0; first < args_.cols; first += kRunCols)
      body(first, min<i64>(kRunCols, args_.cols - first));
  }

  template <bool kExists>
  static CAKE_INLINE float of_vector(const void* vector, i64 col) {
    return kExists ? widen<kWeightDtype>(static_cast<const WeightElement*>(vector)[col]) : 0;
  }
  CAKE_INLINE float weight(i64 col) const { return of_vector<kHasWeight>(args_.weight, col); }
  CAKE_INLINE float other(i64 col) const { return kHasOther ? widen<kDtype>(other_[col]) : 0; }
  CAKE_INLINE float input(i64 col) const { return Step::input(widen<kDtype>(x_[col]), other(col)); }
  CAKE_INLINE float grad(i64 col) const {
    return Step::before_gate(widen<kDtype>(grad_[col]), other(col));
  }

  CAKE_INLINE void store(const StridedRows& to, i64 first, int count, const Element* run) const {
    memcpy(to.at<Element>(index_, first), run, count * sizeof(Element));
  }

  template <class Term>
  float sum(Term term) const {
    return sum_products(args_.cols, term, [](i64) { return 1.0f; });
  }

  void find_center() {
    center_ = Center::of(args_, [&](Center so_far, int) {
      return sum([&](i64 col) { return Step::centered(input(col), so_far); });
    });
  }

  float sum_of_squares() const {
    const auto value = [&](i64 col) { return Step::centered(input(col), center_); };
    return sum_products(args_.cols, value, value);
  }

  // Pads the results with zeros to whole blocks.
  void normalize(i64 first, int count, Element* __restrict y) const {
    for (int i = 0; i < count; ++i) {
      const i64 col = first + i;
      y[i] = narrow<kDtype>(Step::output(args_, Step::centered(input(col), center_), inverse_,
                                         weight(col), of_vector<kHasBias>(args_.bias, col),
                                         other(col)));
    }
    memset(y + count, 0, (round_up(count, kBlock) - count) * sizeof(Element));
  }

  void write_sum(i64 first, int count) const {
    Element sum[kRunCols];
    for (int i = 0; i < count; ++i) sum[i] = narrow<kDtype>(input(first + i));
    store(args_.other_out, first, count, sum);
  }

  Encoder row_encoder() const {
    if (kFormat.scope == Scope::kTensor) return Encoder(given_scale(args_));
    Element amax = 0, y[kRunCols];
    if (kFormat.scope == Scope::kRow) {
      for_each_run([&](i64 first, int count) {
        normalize(first, count, y);
        amax = max(amax, Encoder::maximum(y, count));
      });
    }
    return {amax, args_.rule};
  }

  CAKE_INLINE void write(u32 first, int count, const Element* y, const Encoder& whole_row) const {
    u8* const codes = args_.out.at<u8>(index_, bytes_of_codes(kFormat, first));
    if constexpr (!kFormat.quantizes()) {
      store(args_.out, first, count, y);
    } else if constexpr (kBlock == 1) {
      whole_row.write(y, count, codes);
    } else {
      for (int i = 0; i < count; i += kBlock) {
        const Encoder encoder(Encoder::maximum(y + i, kBlock), args_.rule, given_scale(args_));
        scales_of(args_).put(index_, (first + i) / kBlock, encoder.scale(), kStore);
        encoder.write_block(y + i, count - i, codes + bytes_of_codes(kFormat, i));
      }
    }
  }

  const Args& args_;
  const u32 index_;
  const Element* const x_ = args_.x.at<Element>(index_, 0);
  const Element* const other_ = args_.other.at<Element>(index_, 0);
  const Element* const grad_ = args_.grad.at<Element>(index_, 0);
  Center center_;
  float inverse_;
};

template <class Body>
CAKE_INLINE void for_each_group(const Args& args, Body body) {
  if constexpr (!kForm.is_grouped()) return body(args);
  for (u32 group = 0; group < args.groups; ++group) body(for_group(args, group));
}

// Each part takes a fixed share of the rows, so the number of threads changes no bit.
void backward(const Args& args, bool use_threads) {
  const i64 parts = args.workspace ? args.partials : args.rows;
  const i64 pitch = kForm.vectors() * args.width();
  parallel_for(parts, use_threads, [&](i64 i) {
    if (args.workspace) memset(args.workspace + i * pitch, 0, pitch * sizeof(float));
    for (u32 row = i * args.rows / parts; row < (i + 1) * args.rows / parts; ++row) {
      for_each_group(args, [&](const Args& own) {
        Row(own, row).backward(own.workspace ? own.workspace + i * pitch : nullptr);
      });
    }
  });
  if (args.workspace) add_partial_sums<kWeightDtype>(args.partial_sums(kForm), use_threads);
}

}  // namespace

CAKE_CPU_KERNEL(const Args& args, bool may_use_threads) {
  const bool use_threads =
      may_use_threads && i64(args.rows) * args.width() >= kLeastParallelElements;
  if constexpr (config::backward) {
    backward(args, use_threads);
  } else {
    if (const Scales scales = scales_of(args); kBlock > 1 && scales.has_padding()) {
      scales.zero_padding(0, 1, [](u8* word) { kStore(word, 0); });
    }
    parallel_for(args.rows, use_threads, [&](i64 row) {
      for_each_group(args, [&](const Args& own) { Row(own, row).forward(); });
    });
  }
}

}  // namespace cake::rms_norm
