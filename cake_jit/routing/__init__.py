"""From (form, arch, size) to a program. Nothing here knows a kernel family or imports torch."""
