"""tools/matrix and tools/bisect, which run the cases on other releases of LibTorch and at other commits."""
