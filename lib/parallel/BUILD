load("//lib:concept.bzl", "concept")

concept(
    name = "parallel",
    uses = [
        "base",
        "buffers",
    ],
)
