// The binding of the decode kernel. common/projection_call.h lists its arguments.
#include "common/binding/projection_call.h"
#include "common/launcher.h"
#include "gated_mlp/problem.h"

namespace cake::gated_mlp {
namespace {

class Binding {
 public:
  explicit Binding(const Program& program)
      : share_{program.constant<bool>("gated"), program.constant<int>("row_tiles"),
               program.constant<int>("token_tiles"), program.constant<int>("slices"),
               program.constant<int>("warps")},
        dtype_(dtype_named(program.constant<tvm::ffi::String>("dtype").c_str())),
        device_(program.device()),
        kernel_(program, "gated_mlp_decode", share_.block()) {}

  void operator()(tvm::ffi::PackedArgs values) const {
    const Args args =
        ProjectionCall(share_.gated ? Product::kGated : Product::kPlain, dtype_, device_, values)
            .args();
    if (args.tokens > 0 && args.features > 0) kernel_.launch(share_.grid(args), args);
  }

 private:
  Share share_;
  Dtype dtype_;
  DLDevice device_;
  CudaKernel<Args> kernel_;
};

}  // namespace
}  // namespace cake::gated_mlp

CAKE_EXPORT_BINDING(cake::gated_mlp::Binding)
