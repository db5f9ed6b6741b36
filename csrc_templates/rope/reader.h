// Checks a call, and collects the kernel's arguments from it. The forms take
//   fwd, bwd:  (q, k, cos, sin, positions, q_out, k_out)
//   norm_fwd:  (q, k, cos, sin, positions, q_weight, k_weight, eps, weight_offset, q_out, k_out)
//   norm_bwd:  (q, k, cos, sin, positions, q_weight, k_weight, q_grad, k_grad, eps, weight_offset,
//               workspace, q_out, k_out, q_weight_grad, k_weight_grad)
//   cache_fwd: (q, k, cos, sin, positions, q_weight, k_weight, v, slots, k_scale, v_scale, eps,
//               weight_offset, q_out, k_out, k_cache, v_cache)
//   plain_cache_fwd: the same, with no weights
// k may be None, and with it all that is k's. In forward, q_out may be q, and k_out may be k.
#pragma once

#include "common/binding/call.h"
#include "rope/problem.h"

namespace cake::rope {

class Reader {
 public:
  Reader(const Form& form, Call& call)
      : form_(form), call_(call), q_(call.next("q")), k_(call.next("k")) {}

  static int arguments(const Form& form) {
    return form.caches ? 17 : !form.norms ? 7 : form.backward ? 16 : 11;
  }

  Args read() {
    const Tensor cos = call_.next("cos"), sin = call_.next("sin");
    const Argument positions = call_.next("positions");
    if (q_.expect_min_rank(2).rank() > 4) q_.refuse_shape("at most 4 dimensions");
    if (positions.given() || form_.caches) {
      if (q_.rank() != 3) q_.refuse_shape("shape [tokens, heads, D] with positions or a cache");
    }
    find_heads(positions.given() ? nullptr : &cos);
    for_q_and_k([&](Stream& stream, const Tensor& x) { read_input(stream, x); });
    read_angles(cos, sin, positions);
    if (form_.norms || form_.caches) read_norm();
    const Argument workspace = form_.differentiates_norm() ? call_.next("workspace") : Argument{};
    for_q_and_k("q_out", "k_out", [&](Stream& stream, const Tensor& x, const Tensor& out) {
      const bool replaces = !form_.differentiates_norm() && out.is(x);
      call_.output(out, {x.dtype()}, x.shape(), replaces ? x.name() : "")
          .expect_separate_elements();
      stream.out = heads_of(out);
    });
    if (form_.caches) read_caches();
    if (form_.has_weight() && workspace.given()) read_weight_grads(workspace);
    return args_;
  }

 private:
  template <class Read>
  void for_q_and_k(Read read) {
    read(args_.stream[kQ], q_);
    if (k_.given()) read(args_.stream[kK], k_);
  }

  // With the next two arguments.
  template <class Read>
  void for_q_and_k(const char* for_q, const char* for_k, Read read) {
    const Argument first = call_.next(for_q), second = call_.next(for_k);
    read(args_.stream[kQ], q_, first);
    if (k_.given()) read(args_.stream[kK], k_, second);
  }

  // Of a tensor that broadcasts against q, along q's dimension i.
  i64 size_along(const Tensor& tensor, int i) const {
    const int own = i - (q_.rank() - tensor.rank());
    return i < 0 || own < 0 ? 1 : tensor.size(own);
  }
  i64 stride_along(const Tensor& tensor, int i) const {
    return size_along(tensor, i) > 1 ? tensor.stride(i - (q_.rank() - tensor.rank())) : 0;
  }

  // The heads are the dimension in which q and k differ, or else the densest that shares its
  // angles. The other leading dimensions count the tokens. -1 stands for one that q lacks.
  void find_heads(const Tensor* cos) {
    const int leading = q_.rank() - 1;
    head_dim_ = leading == 3 || !cos || form_.caches ? 1 : -1;
    bool is_shared = false;
    for (int i = 0; cos && !form_.caches && i < leading; ++i) {
      if (k_.given() && size_along(k_, i) != q_.size(i)) {
        head_dim_ = i;
        break;
      }
      if (size_along(*cos, i) == 1 && q_.size(i) > 1 &&
          (!is_shared || q_.stride(i) < q_.stride(head_dim_))) {
        head_dim_ = i, is_shared = true;
      }
    }
    for (int i = 0; i < leading; ++i) {
      if (i != head_dim_) outer_dim_ = inner_dim_, inner_dim_ = i;
    }
    args_.tokens = size_along(q_, outer_dim_) * size_along(q_, inner_dim_);
    args_.token_index = TokenIndex::of(min<i64>(size_along(q_, inner_dim_), 1 << 30));
    args_.cols = q_.width();
  }

  Heads heads_of(const Tensor& tensor) const {
    return {tensor.expect_dense_rows().data<void>(), stride_along(tensor, outer_dim_),
            stride_along(tensor, inner_dim_), stride_along(tensor, head_dim_)};
  }

  void read_input(Stream& stream, const Tensor& x) {
    bool is_alike = x.rank() == q_.rank();
    for (int i = 0; is_alike && i < x.rank(); ++i)
      is_alike = i == head_dim_ || x.size(i) == q_.size(i);
    if (!is_alike) x.refuse_shape("q's shape, " + q_.shape().str() + ", but for the heads");
    x.expect_at_most(30, kLog2MaxCols);
    stream.in = heads_of(call_.input(x, {dlpack_type(form_.dtype)}, x.shape()));
    stream.heads = size_along(x, head_dim_);
  }

  void read_angles(const Tensor& cos, const Tensor& sin, const Argument& positions) {
    const DLDataType dtype = dlpack_type(form_.angle_dtype);
    call_.input(cos.expect_min_rank(1), {dtype}, cos.shape()).expect_dense_rows();
    call_.input(sin, {dtype}, cos.shape()).expect_dense_rows();
    const i64 rotated = form_.per_column ? cos.width() : 2 * cos.width();
    if (rotated % 2 || rotated > args_.cols) {
      cos.refuse_shape("angles for an even number of columns, at most " +
                       std::to_string(args_.cols));
    }
    args_.pairs = rotated / 2;
    if (positions.given()) {
      if (cos.rank() != 2) cos.refuse_shape("2 dimensions with positions");
      args_.positions = indices(positions, cos.size(0));
      args_.cos = {cos.data<void>(), 0, cos.stride(0)},
      args_.sin = {sin.data<void>(), 0, sin.stride(0)};
      return;
    }
    for_q_and_k([&](Stream&, const Tensor& x) {
      bool fits = cos.rank() <= x.rank();
      for (int i = 0; i < x.rank() - 1; ++i)
        fits &= size_along(cos, i) == 1 || size_along(cos, i) == x.size(i);
      if (!fits) cos.refuse_shape("a shape that broadcasts against " + x.shape().str());
    });
    args_.cos = heads_of(cos), args_.sin = heads_of(sin);
  }

  Indices indices(const Tensor& tensor, i64 limit) {
    return {call_.dense_input<void>(tensor, {kInt32, kInt64}, args_.tokens),
            u32(min<i64>(limit, (1ll << 31) - 1)), tensor.dtype() == kInt64};
  }

  void read_norm() {
    for_q_and_k("q_weight", "k_weight", [&](Stream& stream, const Tensor&, const Argument& weight) {
      if (!form_.has_weight()) return weight.expect_none("for this program", "TypeError");
      stream.weight =
          call_.dense_input<void>(weight, {dlpack_type(form_.weight.dtype)}, args_.cols);
    });
    if (form_.backward) {
      for_q_and_k("q_grad", "k_grad", [&](Stream& stream, const Tensor& x, const Tensor& grad) {
        stream.grad = heads_of(call_.input(grad, {x.dtype()}, x.shape()));
      });
    }
    if (form_.caches) read_values_and_slots();
    args_.eps = call_.next("eps").as<float>();
    args_.weight_offset = call_.next("weight_offset").as<float>();
  }

  void read_values_and_slots() {
    const Tensor k = k_;
    args_.stream[kV].in = heads_of(call_.input(call_.next("v"), {k.dtype()}, k.shape()));
    args_.stream[kV].heads = args_.stream[kK].heads;
    args_.slots = indices(call_.next("slots"), 0);
    for (const int which : {kK, kV}) {
      const Argument scale = call_.next(which == kK ? "k_scale" : "v_scale");
      if (!form_.fp8_cache) scale.expect_none("unless the cache is FP8");
      if (!scale.given()) continue;
      if (Tensor(scale).elements() != 1) Tensor(scale).refuse_shape("one element");
      args_.stream[which].scale =
          call_.dense_input<float>(scale, {kFloat32}, Tensor(scale).shape());
    }
  }

  void read_caches() {
    const Tensor k_cache = call_.next("k_cache"), v_cache = call_.next("v_cache");
    if (k_cache.rank() != 4 || k_cache.size(2) != args_.stream[kK].heads ||
        k_cache.width() != args_.cols || k_cache.size(0) * k_cache.size(1) >> 31) {
      k_cache.refuse_shape("shape [blocks, block size, k's heads, D], with fewer than 2^31 slots");
    }
    for (const int which : {kK, kV}) {
      const Tensor& cache = which == kK ? k_cache : v_cache;
      form_.fp8_cache ? call_.output(cache, {kE4M3, kUInt8}, k_cache.shape())
                      : call_.output(cache, {q_.dtype()}, k_cache.shape());
      cache.expect_dense_rows().expect_separate_elements();
      args_.stream[which].cache = {cache.data<void>(), cache.stride(0), cache.stride(1),
                                   cache.stride(2)};
    }
    args_.slots.limit = k_cache.size(0) * k_cache.size(1);
    args_.slot_index = TokenIndex::of(min<i64>(k_cache.size(1), 1ll << 31));
  }

  void read_weight_grads(const Tensor& workspace) {
    const i64 partials = max<i64>(workspace.expect_min_rank(2).rows(), 2);
    args_.partials = min<i64>(partials, 1 << 20);
    args_.workspace = call_.dense_output<float>(workspace, {kFloat32}, {partials, args_.cols});
    for_q_and_k("q_weight_grad", "k_weight_grad",
                [&](Stream& stream, const Tensor&, const Tensor& grad) {
                  stream.weight_grad =
                      call_.dense_output<void>(grad, {dlpack_type(form_.weight.dtype)}, args_.cols);
                });
  }

  const Form& form_;
  Call& call_;
  const Tensor q_;
  const Argument k_;
  int outer_dim_ = -1, inner_dim_ = -1, head_dim_ = -1;
  Args args_{};
};

}  // namespace cake::rope
