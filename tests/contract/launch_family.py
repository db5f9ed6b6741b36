"""Launches a family's routed programs on exact-size buffers, for compute-sanitizer.

It goes through the bindings, so that no GEMM of cuBLAS runs under the sanitizer.
"""

import itertools
import sys

import torch
from contract.cases import FAMILIES, launches
from support import bind_all

device, count = torch.device("cuda", 0), 0
(family,) = [each for each in FAMILIES if each.name == sys.argv[1]]
for form in family.forms:
    programs, cases = launches(form, device)
    for binding, case in itertools.product(bind_all(programs, device), cases):
        binding(*case.arguments)
        count += 1
torch.cuda.synchronize()
print(f"launched {count} kernels")
