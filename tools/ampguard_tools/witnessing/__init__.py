"""tools/witness, which runs a case's scenario on the upstream release that has the bug."""
