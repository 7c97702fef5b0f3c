"""tools/mutate, which plants faults to find out whether the tests catch them."""
