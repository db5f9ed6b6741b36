// The binding of every form. reader.h lists its arguments.
#include "common/binding/binding.h"
#include "rope/reader.h"

namespace cake::rope {

Form form_of(const Program& program) {
  const Dtype dtype = program.dtype("dtype");
  return {program.flag("backward"),
          program.flag("norms"),
          program.flag("caches"),
          dtype,
          program.word("angles") == "fp32" ? Dtype::kFp32 : dtype,
          program.flag("interleaved"),
          program.flag("per_column"),
          weight_named(program.word("weight").c_str(), dtype),
          program.word("cache") == "fp8"};
}

std::optional<Args> read(const Form& form, Call& call) {
  call.expect_count(Reader::arguments(form));
  const Args args = Reader(form, call).read();
  if (args.cols == 0) return {};
  return args;
}

class CudaLauncher {
 public:
  CudaLauncher(const Program& program, const Form& form)
      : form_(form),
        threads_(program.number("threads")),
        run_cols_(program.number("cols_per_thread")),
        heads_per_team_(program.number("heads_per_thread")),
        tile_cols_(program.number("tile_cols")),
        resident_(CudaDevice(program).multiprocessors() *
                  max(program.number("resident_threads") / threads_, 1)),
        aligned_(program, "rope_aligned", {threads_, 0}),
        any_(program, "rope_any", {threads_, 0}),
        weight_grads_(program, "rope_weight_grads", PartialSums::kBlock) {
    if (tile_cols_ > 0) tiled_.emplace(program, "rope_tile", BlockShape{threads_, 0});
  }

  void launch(Args args) const {
    const bool aligned = is_aligned(args);
    const bool tiled = aligned && args.cols == tile_cols_ && 2 * args.pairs == args.cols;
    const int lane_cols = tiled ? 2 * kTileRunCols : run_cols_;
    const int team_heads = aligned ? heads_per_team_ : 1;
    const BlockShape block =
        aligned ? team_block(threads_, args.cols / lane_cols) : general_block(threads_, args.cols);
    if (form_.differentiates_norm())
      args.share_ctas(max(args.workspace ? min(resident_, args.partials) : resident_, 2u));
    u32 ctas = 0, token_teams = 0;
    for (int i = 0; i < form_.streams(); ++i) {
      Stream& stream = args.stream[i];
      stream.teams = TokenIndex::of(ceil_div(stream.heads, team_heads));
      token_teams += stream.teams.inner_size;
      const u32 needed = ceil_div(args.tokens * stream.teams.inner_size, block.teams);
      stream.ctas = form_.differentiates_norm() ? min(needed, stream.ctas) : needed;
      stream.first_cta = ctas;
      ctas += stream.ctas;
    }
    if (tiled && !form_.differentiates_norm()) {
      args.token_teams = TokenIndex::of(token_teams);
      ctas = ceil_div(args.tokens * token_teams, block.teams);
    }
    if (ctas > 0) (tiled ? *tiled_ : aligned ? aligned_ : any_).launch({ctas}, block, args);
    if (!args.workspace) return;
    const PartialSums sums = args.partial_sums();
    weight_grads_.launch(sums.grid(), sums);
  }

 private:
  // Whether runs are whole, lie within one half, and are loaded at once; and heads share angles.
  bool is_aligned(const Args& args) const {
    u64 bits = 0;
    const auto add = [&](const Heads& heads, int element_bytes) {
      bits |= u64(heads.data) | (heads.outer | heads.inner | heads.head) * element_bytes;
    };
    const int bytes = bytes_of(form_.dtype);
    for (const Stream& each : args.stream) {
      add(each.in, bytes), add(each.out, bytes), add(each.grad, bytes);
      add(each.cache, form_.fp8_cache ? 1 : bytes);
      bits |= u64(each.weight);
    }
    add(args.cos, bytes_of(form_.angle_dtype)), add(args.sin, bytes_of(form_.angle_dtype));
    const u32 run_of_pairs = form_.interleaved ? run_cols_ / 2 : run_cols_;
    return bits % 16 == 0 && args.cols % run_cols_ == 0 && args.cols <= run_cols_ * kWarpSize &&
           args.pairs % run_of_pairs == 0 && (args.cos.head | args.sin.head) == 0;
  }

  Form form_;
  int threads_, run_cols_, heads_per_team_;
  u32 tile_cols_, resident_;
  PdlKernel<Args> aligned_, any_;
  std::optional<PdlKernel<Args>> tiled_;
  PdlKernel<PartialSums> weight_grads_;
};

CAKE_EXPORT_BINDING(Binding<form_of, read, CudaLauncher>)

}  // namespace cake::rope
