// The binding of both forms.
//   fwd: (ids [...], weight [rows, cols], out [..., cols])
//   bwd: (ids [...], grad [..., cols], padding_idx, workspace, weight_grad [rows, cols])
// `weight` and `grad` may have gaps between their rows. `padding_idx` may be None, and on the CPU
// the workspace is.
#include "common/binding/binding.h"
#include "embedding/problem.h"

namespace cake::embedding {

struct Form {
  bool is_backward, is_on_cpu;
  DLDataType dtype;  // of backward
};

Form form_of(const Program& program) {
  return {program.flag("backward"), program.device().device_type == kDLCPU,
          dlpack_type(program.dtype("dtype"))};
}

class Reader {
 public:
  Reader(const Form& form, Call& call) : form_(form), call_(call) {}

  std::optional<Args> read() {
    call_.expect_count(form_.is_backward ? 5 : 3);
    if (form_.is_backward) {
      read_backward();
    } else {
      read_forward();
    }
    if (form_.is_on_cpu) expect_ids_in_range();
    if (args_.cols == 0 || (form_.is_backward ? args_.rows : args_.tokens) == 0) return {};
    return args_;
  }

 private:
  void read_forward() {
    const Tensor ids = call_.next("ids"), weight = call_.next("weight"), out = call_.next("out");
    weight.expect_dtype({kBFloat16, kFloat16, kFloat32});
    read_sizes(ids, weight, out);
    read_rows(call_.input(weight, {weight.dtype()}, {args_.rows, args_.cols}), out,
              out.shape_with_width(args_.cols));
  }

  void read_backward() {
    const Tensor ids = call_.next("ids"), grad = call_.next("grad");
    const Argument padding = call_.next("padding_idx"), workspace = call_.next("workspace");
    const Tensor weight_grad = call_.next("weight_grad");
    read_sizes(ids, weight_grad.expect_dtype({form_.dtype}), grad);
    read_rows(call_.input(grad, {form_.dtype}, grad.shape_with_width(args_.cols)), weight_grad,
              {args_.rows, args_.cols});
    if (padding.given() && !args_.is_in_range(padding.as<i64>()))
      fail("ValueError", "padding_idx must be in [0, %u), or None", args_.rows);
    args_.padding_row = padding.value_or<i64>(args_.rows);
    if (form_.is_on_cpu) return workspace.expect_none("on the CPU");
    divide_workspace(workspace);
  }

  // `table` has a row for each id, and `by_token` has one for each token.
  void read_sizes(const Tensor& ids, const Tensor& table, const Tensor& by_token) {
    args_.ids =
        call_.dense_input<void>(ids, {kInt32, kInt64}, by_token.expect_min_rank(1).leading_shape());
    args_.has_wide_ids = ids.dtype() == kInt64;
    args_.tokens = by_token.expect_at_most(30, 22).rows();
    args_.rows = table.expect_min_rank(2).expect_at_most(30, 22).rows();
    args_.cols = table.width();
    element_bytes_ = table.dtype().bits / 8;
    args_.chunks = ceil_div(args_.cols * element_bytes_, kChunkBytes);
  }

  void read_rows(const Tensor& from, const Tensor& to, const Dims& to_shape) {
    args_.from = {from.expect_rows().data<void>(), from.row_stride()};
    args_.to = {call_.dense_output<void>(to, {from.dtype()}, to_shape), args_.cols};
    const u64 strides = (args_.from.stride | args_.to.stride) * element_bytes_;
    args_.is_aligned = (u64(args_.from.data) | u64(args_.to.data) | strides) % kChunkBytes == 0;
    if (!form_.is_backward) {  // which copies halves of 16 bits, whatever the dtype
      const int halves = element_bytes_ / 2;
      args_.cols *= halves, args_.from.stride *= halves, args_.to.stride *= halves;
    }
  }

  void divide_workspace(const Tensor& workspace) {
    const i64 sums = i64(args_.slots()) * args_.chunks;
    const i64 partials = sizeof(Summary) + i64(args_.tokens) * sizeof(Entry);
    const i64 arrivals = partials + sums * (kChunkBytes / element_bytes_) * sizeof(float);
    const i64 is_used = arrivals + sums * sizeof(u32);
    u8* const data = call_.dense_output<u8>(workspace, {kUInt8}, is_used + args_.rows);
    if (u64(data) % 16) fail("ValueError", "workspace must start at a multiple of 16 bytes");
    args_.workspace = {reinterpret_cast<Summary*>(data),
                       reinterpret_cast<Entry*>(data + sizeof(Summary)), data + partials,
                       reinterpret_cast<u32*>(data + arrivals), data + is_used};
  }

  void expect_ids_in_range() const {
    for (u32 token = 0; token < args_.tokens; ++token) {
      if (const i64 id = args_.id(token); !args_.is_in_range(id))
        fail("ValueError", "ids must be in [0, %u), the rows of weight, got %lld", args_.rows, id);
    }
  }

  const Form& form_;
  Call& call_;
  u32 element_bytes_;
  Args args_{};
};

std::optional<Args> read(const Form& form, Call& call) { return Reader(form, call).read(); }

class CudaLauncher {
 public:
  CudaLauncher(const Program& program, const Form& form)
      : threads_(program.number("threads")),
        loads_(program.number("loads")),
        stripe_chunks_(program.number("stripe_bytes") / kChunkBytes),
        sms_(CudaDevice(program).multiprocessors()),
        aligned_(program, "embedding_aligned", {threads_, 0}),
        any_(program, "embedding_any", {threads_, 0}) {
    if (form.is_backward) sort_.emplace(program, "embedding_sort", kSortBlock);
  }

  void launch(Args args) const {
    const PdlKernel<Args>& kernel = args.is_aligned ? aligned_ : any_;
    const u32 stripes = cut_into_stripes(args);
    if (!sort_) return kernel.launch({ctas_for(args, args.tokens, loads_), stripes}, args);

    while (2 << args.sort_bits < sms_ || kMaxBins << args.sort_bits < args.rows) ++args.sort_bits;
    args.bins = ceil_div(args.rows, 1 << args.sort_bits);
    if (args.is_aligned && args.from.stride == args.cols)
      args.prefetch_bytes = min(u64(args.tokens) * args.chunks * kChunkBytes, kMaxPrefetchBytes);
    args.sum_ctas = ctas_for(args, args.tokens, kSegmentTokens);
    const u32 fill_ctas = ctas_for(args, args.rows, kFillRows);
    sort_->launch({(1u << args.sort_bits) + 1}, args);
    kernel.launch({args.sum_ctas + fill_ctas, stripes}, args);
  }

 private:
  static constexpr BlockShape kSortBlock{kSortThreads, sizeof(SortShared)};
  static constexpr u64 kMaxPrefetchBytes = 24 << 20;  // about what stays in the L2

  // They are about equally wide, and start at multiples of 128 bytes.
  u32 cut_into_stripes(Args& args) const {
    const u32 stripes = ceil_div(args.chunks, stripe_chunks_);
    const u32 chunks = min(round_up(ceil_div(args.chunks, stripes), 8), args.chunks);
    args.stripe_chunks = sort_ ? chunks : round_up(chunks, loads_);  // that many lanes share ids
    args.per_stripe = FastDivisor::of(args.stripe_chunks);
    return ceil_div(args.chunks, args.stripe_chunks);
  }

  // With a thread for each of a stripe's chunks, in every `group` rows.
  u32 ctas_for(const Args& args, u32 rows, u32 group) const {
    const u64 threads = u64(ceil_div(rows, group)) * args.stripe_chunks;
    if (threads > Grid::kMaxX - threads_)
      fail("ValueError", "the result has %u rows of %u bytes, which is too large", rows,
           args.chunks * kChunkBytes);
    return ceil_div(threads, threads_);
  }

  int threads_, loads_, stripe_chunks_, sms_;
  PdlKernel<Args> aligned_, any_;
  std::optional<PdlKernel<Args>> sort_;
};

CAKE_EXPORT_BINDING(Binding<form_of, read, CudaLauncher>)

}  // namespace cake::embedding
