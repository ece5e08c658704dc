"""Find the kernels for products of two computed matrices: matmuls and attention."""
