// The binding of every form. reader.h lists its arguments.
#include "common/binding/binding.h"
#include "gated_act/geometry.h"
#include "gated_act/reader.h"

namespace cake::gated_act {

Form form_of(const Program& program) {
  return {stage_named(program.word("stage").c_str()),
          format_named(program.word("format").c_str()),
          program.flag("rowwise"),
          program.flag("colwise"),
          program.dtype("dtype"),
          program.flag("interleaved") && program.flag("gated"),
          program.flag("weighted"),
          program.flag("skip_padding"),
          program.flag("adjusted"),
          program.flag("gated")};
}

std::optional<Args> read(const Form& form, Call& call) {
  call.expect_count(kLeastArguments + (call.count() > kLeastArguments));
  const Args args = Reader(form, call).read();
  if (args.rows == 0 || args.matrices(form) == 0) return {};
  return args;
}

class CudaLauncher {
 public:
  CudaLauncher(const Program& program, const Form& form)
      : form_(form),
        tile_{program.number("tile_rows"),       program.number("tile_cols"),
              program.number("rows_per_thread"), program.number("cols_per_thread"),
              program.number("batches"),         program.number("band_tiles")},
        walk_{program.constant<u32>("row_threads"), program.constant<u32>("chunks_per_thread")},
        by_fit_{{program, "gated_act_whole", block()},
                {program, "gated_act_aligned", block()},
                {program, "gated_act_any", block()}} {
    const BlockShape warp_a_row{kRowsPerSumCta * kWarpSize, 0};
    if (form.sums_rows()) sum_rows_.emplace(program, "gated_act_sum_rows", warp_a_row);
  }

  void launch(Args args) const {
    const u64 rows = u64(args.matrices(form_)) * args.rows;
    if (form_.format.scope == Scope::kRow) {
      const Fit fit = is_aligned(form_, args) ? Fit::kAligned : Fit::kAny;
      by_fit_[int(fit)].launch({rows}, walk_.block(form_, args.cols), args);
    } else if (args.cols > 0) {
      args.band = tile_.even_band(form_, args), args.per_band = FastDivisor::of(args.band);
      by_fit_[int(tile_.fit(form_, args))].launch(tile_.grid(form_, args), args);
    }
    if (args.row_weights_grad) sum_rows_->launch({ceil_div(rows, kRowsPerSumCta)}, args);
  }

 private:
  BlockShape block() const {
    return form_.format.scope == Scope::kRow ? walk_.largest_block() : tile_.block(form_);
  }

  Form form_;
  Tile tile_;
  RowWalk walk_;
  PdlKernel<Args> by_fit_[3];
  std::optional<PdlKernel<Args>> sum_rows_;
};

CAKE_EXPORT_BINDING(Binding<form_of, read, CudaLauncher>)

}  // namespace cake::gated_act
