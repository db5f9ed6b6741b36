"""Launches each kernel of many programs on exact-size buffers, for compute-sanitizer.

The arguments are which share of the forms to take, and of how many.
"""

import random
import sys

import torch
from calls import FAMILY, random_case, seeded_programs

device, generator, launches = torch.device("cuda"), random.Random(0), 0
share, shares = map(int, sys.argv[1:])
for form in list(FAMILY.forms)[share::shares]:
    for program, binding in seeded_programs(form, device, 2):
        for whole in (True, False, False):
            binding(*random_case(generator, program, device, whole).workload().arguments)
            launches += 1
torch.cuda.synchronize()
print(f"launched {launches} kernels")
