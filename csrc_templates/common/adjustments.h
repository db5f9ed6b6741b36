// The run-time settings of a gated activation.
#pragma once

namespace cake {

struct Adjustments {
  float gate_scale, alpha;
  float limit;  // infinite for none
  float up_offset;
};

}  // namespace cake
