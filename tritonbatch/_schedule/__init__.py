"""Who runs when, from rows, shapes, levels and times. It knows no tensors and no server."""
