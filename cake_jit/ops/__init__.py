"""The public ops, one module a family. Importing one registers its `torch.ops.cake_jit` ops."""
