"""Channel routing: its linear layers, its head, their kernels, and the method that sets their price."""
