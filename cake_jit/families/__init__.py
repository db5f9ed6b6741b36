"""One package for each kernel family: its op, its reference and its workloads."""
