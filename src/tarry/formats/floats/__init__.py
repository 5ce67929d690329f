"""Plain floating-point weights, row after row, as PyTorch holds them."""
