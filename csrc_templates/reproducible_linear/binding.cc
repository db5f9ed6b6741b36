// The binding of both forms: (x, weight, bias, out). The bias may be None.
#include "common/binding/binding.h"
#include "reproducible_linear/problem.h"

namespace cake::reproducible_linear {

struct Form {
  Dtype dtype, weight_dtype;
};

Form form_of(const Program& program) {
  return {program.dtype("dtype"), program.dtype("weight_dtype")};
}

std::optional<Args> read(const Form& form, Call& call) {
  call.expect_count(4);
  const Tensor x = call.next("x"), weight = call.next("weight");
  x.expect_min_rank(1).expect_at_most(30, 30);
  weight.expect_min_rank(2).expect_at_most(30, 30);
  Args args{u32(x.rows()), u32(weight.rows()), u32(x.width())};
  call.input(x, {dlpack_type(form.dtype)}, x.shape()).expect_rows();
  call.input(weight, {dlpack_type(form.weight_dtype)}, {args.features, args.depth}).expect_rows();
  args.x = x.data<void>(), args.x_stride = x.row_stride();
  args.weight = weight.data<void>(), args.weight_stride = weight.row_stride();
  if (const Argument bias = call.next("bias"); bias.given()) {
    args.bias = call.dense_input<void>(bias, {kBFloat16, kFloat16, kFloat32}, args.features);
    for (const Dtype each : {Dtype::kBf16, Dtype::kFp16, Dtype::kFp32}) {
      if (dlpack_type(each) == Tensor(bias).dtype()) args.bias_dtype = each;
    }
  }
  args.out =
      call.dense_output<float>(call.next("out"), {kFloat32}, x.shape_with_width(args.features));
  if (args.tokens == 0 || args.features == 0) return {};
  return args;
}

struct CudaLauncher {
  int x_bytes;
  Tile tile;
  PdlKernel<Args> aligned, any;

  CudaLauncher(const Program& program, const Form& form)
      : x_bytes(bytes_of(form.dtype)),
        tile{program.flag("narrow"),
             program.number("tile_tokens"),
             program.number("tile_features"),
             program.number("thread_tokens"),
             program.number("thread_features"),
             program.number("slices"),
             program.number("loads")},
        aligned(program, "reproducible_linear_aligned", tile.block()),
        any(program, "reproducible_linear_any", tile.block()) {}

  void launch(const Args& args) const {
    const u64 bits = u64(args.x) | u64(args.weight) | args.x_stride * x_bytes |
                     (args.weight_stride | args.depth) * 2;
    (bits % 16 ? any : aligned).launch(tile.grid(args), args);
  }
};

CAKE_EXPORT_BINDING(Binding<form_of, read, CudaLauncher>)

}  // namespace cake::reproducible_linear
