"""The operators of `com.microsoft` that onnxruntime's optimisers and quantizers write."""
