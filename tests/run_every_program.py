"""Launches each kernel of every shipped program on exact-size buffers, for compute-sanitizer."""

import torch
from support import FORMS, bind_all, normals, shipped_programs

device, launches = torch.device("cuda"), 0
programs = [(form, program) for form in FORMS for program in shipped_programs(form, device)]
bindings = bind_all([program for _, program in programs], device)
for rows, k in [(1, 32), (144, 288), (131, 160), (256, 512)]:
    x, grad = normals(rows, k, device)
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
    for (form, _), binding in zip(programs, bindings, strict=True):
        out = form.call(x, grad)
        for each in (x, shifted):
            binding(*form.inputs(each, grad), *out)
            launches += 1
torch.cuda.synchronize()
print(f"launched {launches} kernels")
