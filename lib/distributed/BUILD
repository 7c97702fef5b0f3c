load("//lib:concept.bzl", "concept")

concept(
    name = "distributed",
    uses = [
        "base",
        "buffers",
        "optim",
        "ranks",
        "step",
        "weights",
    ],
)
