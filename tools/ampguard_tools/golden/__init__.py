"""The independent references of the golden runs."""
