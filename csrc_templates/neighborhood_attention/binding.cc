// The binding of both forms, which take
//   fwd: (q, k, v, window, dilation, scale, out)
//   bwd: (q, k, v, out_grad, window, dilation, scale, workspace, q_grad, k_grad, v_grad)
#include <vector>

#include "common/binding/binding.h"
#include "neighborhood_attention/problem.h"

namespace cake::neighborhood_attention {

struct Form {
  bool backward;
  Dtype dtype;
};

Form form_of(const Program& program) { return {program.flag("backward"), program.dtype("dtype")}; }

std::optional<Args> read(const Form& form, Call& call) {
  call.expect_count(form.backward ? 11 : 7);
  const Tensor q = call.peek("q");
  if (q.rank() != 4) q.refuse_shape("shape [batch, heads, length, dim]");
  q.expect_at_most(29, kLog2MaxCols);

  const auto heads_of = [&](const Tensor& x) {
    x.expect_dense_rows();
    const auto stride = [&](int i) {
      return x.size(i) > 1 ? x.stride(i) * bytes_of(form.dtype) : 0;
    };
    return Heads{x.data<u8>(), stride(0), stride(1), stride(2)};
  };
  const auto input = [&](const char* name) {
    return heads_of(call.input(call.next(name), {dlpack_type(form.dtype)}, q.shape()));
  };
  const auto output = [&](const char* name) {
    return heads_of(
        call.output(call.next(name), {q.dtype()}, q.shape()).expect_separate_elements());
  };

  Args args{u32(q.size(0)), u32(q.size(1)), u32(q.width())};
  args.q = input("q"), args.k = input("k"), args.v = input("v");
  if (form.backward) args.out = input("out_grad");
  const i64 window = call.next("window").as<int64_t>();
  const i64 dilation = call.next("dilation").as<int64_t>();
  if (window < 1 || window % 2 == 0)
    fail("ValueError", "window must be odd and positive, got %lld", window);
  if (dilation < 1) fail("ValueError", "dilation must be positive, got %lld", dilation);
  args.scale = call.next("scale").as<float>();
  if (!q.empty()) args.band = Band::of(q.size(2), window, dilation);

  if (form.backward) {
    const Dims shape{q.size(0) * q.size(1) * args.band.slots(), sizeof(QueryStats) / sizeof(float)};
    args.stats = call.dense_output<QueryStats>(call.next("workspace"), {kFloat32}, shape);
    args.q_grad = output("q_grad"), args.k_grad = output("k_grad"), args.v_grad = output("v_grad");
  } else {
    args.out = output("out");
  }
  if (q.empty()) return {};
  return args;
}

class CudaLauncher {
 public:
  CudaLauncher(const Program& program, const Form& form)
      : dtype_(form.dtype),
        threads_(program.number("threads")),
        cols_per_thread_(program.number("cols_per_thread")),
        tile_rows_(program.number("tile_rows")) {
    const auto load = [&](const std::string& name) {
      return Kernel(program, ("neighborhood_attention_" + name).c_str(), {threads_, 0});
    };
    aligned_.push_back(load("queries_aligned")), any_.push_back(load("queries_any"));
    if (!form.backward) return;
    aligned_.push_back(load("keys_aligned")), any_.push_back(load("keys_any"));
    fused_ = load("fused");
  }

  void launch(const Args& args) const {
    const u32 radius = args.band.radius;
    const bool aligned = is_aligned(args);
    if (fused_ && aligned && radius <= kMaxFusedRadius) {
      launch(*fused_, args, tile_rows_ - 2 * radius);
    } else {
      for (const Kernel& kernel : aligned ? aligned_ : any_) launch(kernel, args, tile_rows_);
    }
  }

 private:
  using Kernel = PdlKernel<Args>;

  void launch(const Kernel& kernel, Args args, u32 tile_slots) const {
    int lanes = kStepRows;
    while (lanes * cols_per_thread_ < args.cols) lanes *= 2;
    if (lanes > kWarpSize) {
      fail("RouteError", "heads of %u columns need a route with more than %d cols_per_thread",
           args.cols, cols_per_thread_);
    }
    args.tiles = ceil_div(args.band.slots(), tile_slots);
    args.per_tile = FastDivisor::of(args.heads), args.per_batch = FastDivisor::of(args.tiles);
    kernel.launch({u64(args.batch) * args.tiles * args.heads}, {lanes, 0, threads_ / lanes}, args);
  }

  // Whether runs are whole and are loaded at once, and a row's stride has 32 bits.
  bool is_aligned(const Args& args) const {
    u64 bits = args.cols * bytes_of(dtype_);
    for (const Heads& x :
         {args.q, args.k, args.v, args.out, args.q_grad, args.k_grad, args.v_grad}) {
      if (x.row_stride >> 32) return false;
      bits |= u64(x.data) | x.batch_stride | x.head_stride | x.row_stride;
    }
    return bits % (run_cols(dtype_, cols_per_thread_) * bytes_of(dtype_)) == 0;
  }

  Dtype dtype_;
  int threads_, cols_per_thread_, tile_rows_;
  std::vector<Kernel> aligned_, any_;  // in the order of their launches
  std::optional<Kernel> fused_;
};

CAKE_EXPORT_BINDING(Binding<form_of, read, CudaLauncher>)

}  // namespace cake::neighborhood_attention
