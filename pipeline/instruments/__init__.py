"""What `profile` measures with: a clock around each kernel, and the processor's peak."""
