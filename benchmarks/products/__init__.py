"""The suites of single products and fused layers."""
