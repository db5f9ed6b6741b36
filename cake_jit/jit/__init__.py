"""From templates to loaded code. Nothing here knows a kernel family or imports torch."""
