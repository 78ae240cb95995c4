"""The public layouts of quantized weights. Each module reads and writes one `quant_method`."""
