load("//lib:concept.bzl", "concept")

concept(
    name = "optim",
    uses = [
        "base",
        "checkpoint",
        "ranks",
        "step",
        "weights",
    ],
)
