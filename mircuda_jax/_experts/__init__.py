"""`moe`: a whole mixture-of-experts layer, on the one product and three movements of data."""
