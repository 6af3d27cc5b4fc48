"""What quantized weights mean, without the libraries that made them."""
