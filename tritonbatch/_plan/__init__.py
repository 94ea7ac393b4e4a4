"""Planning and scheduling policy: rows, shapes, levels and times. It knows no tensors."""
