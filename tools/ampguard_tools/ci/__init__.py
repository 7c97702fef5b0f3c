"""The command .ci/run."""
