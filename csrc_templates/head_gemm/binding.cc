// The binding of every form. `bias` and `softcap` may be None.
//   logits:      (hidden, weight, counted, first, bias, out)
//   partials:    (hidden, weight, counted, first, bias, target, vocab_start, logit_scale, softcap,
//                 temperature, out)
//   hidden_grad: (gradient, weight, counted, first, tokens, out)
//   weight_grad: (gradient, hidden, counted, first, factor, adds, out)
// `counted` is one int32. Rows from `counted - first` on are not written, and their `gradient` must
// be zero. A gradient's `out` is contiguous FP32, or with a `factor` it is in 16 bits.
// hidden_grad adds each row's result to the row of `out` that `tokens` names.
#include "common/binding/binding.h"
#include "common/gemm/launcher.h"
#include "head_gemm/problem.h"

namespace cake::head_gemm {

struct Form {
  Stage stage;
  DLDataType dtype;
};

Form form_of(const Program& program) {
  return {stage_named(program.word("stage").c_str()), dlpack_type(program.dtype("dtype"))};
}

class Reader {
 public:
  Reader(const Form& form, Call& call) : form_(form), call_(call) {}

  Args read() {
    if (form_.stage == Stage::kLogits) read_logits();
    if (form_.stage == Stage::kPartials) read_partials();
    if (form_.stage == Stage::kHiddenGrad) read_hidden_grad();
    if (form_.stage == Stage::kWeightGrad) read_weight_grad();
    return args_;
  }

 private:
  void read_logits() {
    call_.expect_count(6);
    read_layer();
    read_rounded_out();
  }

  void read_partials() {
    call_.expect_count(11);
    read_layer();
    args_.target = call_.dense_input<i64>(call_.next("target"), {kInt64}, args_.size.m);
    args_.vocab_start = below_2_to_30("vocab_start");
    const double scale = call_.next("logit_scale").as<double>();
    const double softcap = call_.next("softcap").value_or(0.0);
    args_.transform = LogitTransform::of(scale, softcap, call_.next("temperature").as<double>());
    const Dims shape(ceil_div(args_.size.n, kPartialCols),
                     Dims(args_.size.m, sizeof(TokenPartial) / 4));
    args_.partials = aligned_output<TokenPartial>(call_.next("out"), shape);
  }

  void read_layer() {
    const Tensor hidden = matrix("hidden"), weight = matrix("weight");
    args_.size = {u32(hidden.rows()), u32(weight.rows()), u32(hidden.width())};
    read_inputs(hidden, weight, {weight.rows(), hidden.width()});
    if (const Argument bias = call_.next("bias"); bias.given())
      args_.bias = call_.dense_input<u16>(bias, {form_.dtype}, args_.size.n);
  }

  void read_hidden_grad() {
    call_.expect_count(6);
    const Tensor gradient = matrix("gradient"), weight = matrix("weight");
    args_.size = {u32(gradient.rows()), u32(weight.width()), u32(gradient.width())};
    read_inputs(gradient, weight, {gradient.width(), weight.width()});
    args_.tokens = call_.dense_input<i64>(call_.next("tokens"), {kInt64}, args_.size.m);
    const Tensor out = matrix("out");
    args_.token_count = out.rows(), args_.adds = true;
    args_.sums = aligned_output<float>(out, {out.rows(), args_.size.n});
  }

  void read_weight_grad() {
    call_.expect_count(7);
    const Tensor gradient = matrix("gradient"), hidden = matrix("hidden");
    args_.size = {u32(gradient.width()), u32(hidden.width()), u32(gradient.rows())};
    read_inputs(gradient, hidden, {gradient.rows(), hidden.width()});
    const Argument factor = call_.next("factor");
    args_.adds = call_.next("adds").as<bool>();
    if (!factor.given()) {
      args_.sums = aligned_output<float>(call_.next("out"), {args_.size.m, args_.size.n});
      return;
    }
    if (args_.adds) fail("ValueError", "adds must be False beside a factor");
    args_.factor = one<float>(factor, kFloat32);
    read_rounded_out();
  }

  Tensor matrix(const char* name) {
    const Tensor tensor = call_.next(name);
    if (tensor.rank() != 2 || tensor.expect_at_most(30, 30).elements() == 0)
      tensor.refuse_shape("2 dimensions, and neither empty");
    return tensor;
  }

  void read_inputs(const Tensor& a, const Tensor& b, const Dims& b_shape) {
    args_.a = aligned(call_.input(a, {form_.dtype}, a.shape()).expect_rows());
    args_.b = aligned(call_.input(b, {form_.dtype}, b_shape).expect_rows());
    args_.counted = one<int>(call_.next("counted"), kInt32);
    args_.first = below_2_to_30("first");
  }

  u32 below_2_to_30(const char* name) {
    const i64 value = call_.next(name).as<i64>();
    if (value >> 30) fail("ValueError", "%s must be from 0 to 2^30 - 1", name);
    return value;
  }

  template <class T>
  const T* one(const Tensor& tensor, DLDataType dtype) {
    if (tensor.elements() != 1) tensor.refuse_shape("one element");
    return call_.dense_input<T>(tensor, {dtype}, tensor.shape());
  }

  void read_rounded_out() {
    const Tensor out = call_.next("out");
    call_.output(out, {form_.dtype}, {args_.size.m, args_.size.n});
    args_.out = aligned(out.expect_separate_rows());
  }

  template <class T>
  T* aligned_output(const Tensor& out, const Dims& shape) {
    T* const data = call_.dense_output<T>(out, {kFloat32}, shape);
    if (u64(data) % 16) fail("ValueError", "out must start at a multiple of 16 bytes");
    return data;
  }

  static Rows aligned(const Tensor& tensor) {
    const Rows rows{tensor.data<u16>(), tensor.row_stride()};
    if ((u64(rows.data) / sizeof(u16) | rows.stride | tensor.width()) % 8 == 0) return rows;
    fail("ValueError", "%s must have rows that start and end at multiples of 16 bytes",
         tensor.name());
  }

  const Form& form_;
  Call& call_;
  Args args_{};
};

std::optional<Args> read(const Form& form, Call& call) { return Reader(form, call).read(); }

gemm::Tiling tiling_of(const Program& program, const Form& form) {
  gemm::Tiling tiling{{},
                      program.flag("ping_pong"),
                      program.number("consumer_rows"),
                      program.number("tile_cols"),
                      program.number("stages"),
                      program.number("cluster")};
  tiling.store_boxes = program.number("store_boxes");
  return with_layouts(form.stage, tiling);
}

struct CudaLauncher {
  gemm::Launcher<Args> kernel;

  CudaLauncher(const Program& program, const Form& form)
      : kernel(program, "head_gemm_kernel", tiling_of(program, form)) {}

  void launch(Args args) const {
    kernel.map_out(args.operands, args.out, args.size);
    kernel.launch(args, args.a, &args.b);
  }
};

CAKE_EXPORT_BINDING(Binding<form_of, read, CudaLauncher>)

}  // namespace cake::head_gemm
