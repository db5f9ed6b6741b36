"""The mechanism that makes a torch op of a kernel. It knows no family."""
