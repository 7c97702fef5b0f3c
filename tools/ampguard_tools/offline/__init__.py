"""The offline runner. It needs only the standard library of Python 3.10, because nothing can be installed there."""
