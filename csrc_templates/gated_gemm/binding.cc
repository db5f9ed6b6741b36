// The binding of both forms. common/binding/projection.h lists their arguments.
#include "common/binding/binding.h"
#include "common/binding/projection.h"
#include "common/gemm/launcher.h"
#include "gated_gemm/problem.h"

namespace cake::gated_gemm {

struct Form {
  bool backward;
  Dtype dtype;
};

Form form_of(const Program& program) { return {program.flag("backward"), program.dtype("dtype")}; }

std::optional<Projection> read(const Form& form, Call& call) {
  ProjectionReader reader(call, form.dtype);
  const std::optional<Projection> mlp = form.backward ? reader.gated_backward() : reader.gated();
  if (mlp && (mlp->depth == 0 || mlp->features % 8 || !reader.has_aligned_outputs())) {
    fail("ValueError",
         "widths must be positive multiples of 8, and every row start at a multiple of 16 bytes");
  }
  return mlp;
}

struct CudaLauncher {
  gemm::Launcher<Args> kernel;

  CudaLauncher(const Program& program, const Form& form)
      : kernel(program, "gated_gemm_kernel",
               {weight_layout(form.backward), program.flag("take_turns"),
                program.number("consumer_tokens"), program.number("tile_cols"),
                program.number("stages"), program.number("cluster")}) {}

  void launch(const Projection& mlp) const { kernel.launch({{}, mlp}, mlp.x, mlp.weight); }
};

CAKE_EXPORT_BINDING(Binding<form_of, read, CudaLauncher>)

}  // namespace cake::gated_gemm
