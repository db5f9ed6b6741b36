// The binding of the decode kernel. common/binding/projection.h lists its arguments.
#include "common/binding/binding.h"
#include "common/binding/projection.h"
#include "common/gemm/streaming.h"

namespace cake::gated_mlp {

struct Form {
  Dtype dtype;
  gemm::Share share;
};

Form form_of(const Program& program) {
  return {program.dtype("dtype"),
          {program.flag("gated"), program.number("row_tiles"), program.number("token_tiles"),
           program.number("slices"), program.number("warps")}};
}

std::optional<Projection> read(const Form& form, Call& call) {
  ProjectionReader reader(call, form.dtype);
  return form.share.gated ? reader.gated() : reader.plain();
}

struct CudaLauncher {
  gemm::Share share;
  PdlKernel<Projection> kernel;

  CudaLauncher(const Program& program, const Form& form)
      : share(form.share), kernel(program, "gated_mlp_decode", share.block()) {}

  void launch(const Projection& args) const { kernel.launch(share.grid(args), args); }
};

CAKE_EXPORT_BINDING(Binding<form_of, read, CudaLauncher>)

}  // namespace cake::gated_mlp
