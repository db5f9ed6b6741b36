// The binding of both forms. All tensors are contiguous, and `bias` and `padding` may be None.
//   fwd: (logits, bias, padding, is_sigmoid, renormalize, scale, groups, top_groups, weights, ids)
//   bwd: (logits, ids, weights_grad, is_sigmoid, renormalize, scale, logits_grad)
#include "common/binding/binding.h"
#include "moe_route/problem.h"

namespace cake::moe_route {

constexpr DLDataType kBool{kDLBool, 8, 1};

struct Form {
  bool backward;
  DLDataType dtype;
};

Form form_of(const Program& program) {
  return {program.flag("backward"), dlpack_type(program.dtype("dtype"))};
}

void read_scoring(Call& call, Args& args) {
  args.is_sigmoid = call.next("is_sigmoid").as<bool>();
  args.renormalizes = call.next("renormalize").as<bool>();
  args.scale = call.next("scale").as<float>();
}

void read_forward(Call& call, const Tensor& logits, Args& args) {
  if (const Argument bias = call.next("bias"); bias.given())
    args.bias = call.dense_input<float>(bias, {kFloat32}, args.experts);
  if (const Argument padding = call.next("padding"); padding.given())
    args.padding = call.dense_input<u8>(padding, {kBool}, args.tokens);
  read_scoring(call, args);
  const i64 groups = call.next("groups").as<i64>(), top = call.next("top_groups").as<i64>();
  if (groups < 1 || args.experts % groups || top < 1 || top > groups)
    fail("ValueError", "groups must divide the experts, and top_groups be from 1 to groups");
  const Tensor weights = call.next("weights");
  if (weights.width() < 1 || weights.width() > args.experts / groups * top)
    weights.refuse_shape("a column for each choice, and no more than there are to choose from");
  args.groups = groups, args.top_groups = top, args.top_k = weights.width();
  const Dims shape = logits.shape_with_width(args.top_k);
  args.weights = call.dense_output<float>(weights, {kFloat32}, shape);
  args.ids = call.dense_output<int>(call.next("ids"), {kInt32}, shape);
}

void read_backward(Call& call, const Tensor& logits, Args& args) {
  const Tensor ids = call.next("ids");
  args.top_k = ids.expect_at_most(30, 12).width();
  const Dims shape = logits.shape_with_width(args.top_k);
  args.ids = call.dense_input<int>(ids, {kInt32}, shape);
  args.weights = call.dense_input<float>(call.next("weights_grad"), {kFloat32}, shape);
  read_scoring(call, args);
  args.logits_grad =
      call.dense_output<void>(call.next("logits_grad"), {logits.dtype()}, logits.shape());
}

std::optional<Args> read(const Form& form, Call& call) {
  call.expect_count(form.backward ? 7 : 10);
  const Tensor logits = call.next("logits");
  if (logits.expect_min_rank(1).expect_at_most(30, 12).width() == 0)
    logits.refuse_shape("at least one expert");
  Args args{u32(logits.rows()), u32(logits.width())};
  args.logits = call.dense_input<void>(logits, {form.dtype}, logits.shape());
  form.backward ? read_backward(call, logits, args) : read_forward(call, logits, args);
  if (args.tokens == 0) return {};
  return args;
}

struct CudaLauncher {
  static constexpr int kSharedBytes = 48 << 10;
  int warps;
  PdlKernel<Args> kernel;

  CudaLauncher(const Program& program, const Form&)
      : warps(program.number("warps")),
        kernel(program, "moe_route_kernel", {warps * kWarpSize, kSharedBytes}) {}

  void launch(const Args& args) const {
    const int bytes = args.scratch_words() * sizeof(u32), teams = min(warps, kSharedBytes / bytes);
    kernel.launch({ceil_div(args.tokens, teams)}, {kWarpSize, teams * bytes, teams}, args);
  }
};

CAKE_EXPORT_BINDING(Binding<form_of, read, CudaLauncher>)

}  // namespace cake::moe_route
