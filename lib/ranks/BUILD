load("//lib:concept.bzl", "concept")

concept(
    name = "ranks",
    uses = [
        "base",
        "buffers",
        "checkpoint",
        "data",
    ],
)
