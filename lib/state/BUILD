load("//lib:concept.bzl", "concept")

concept(
    name = "state",
    uses = [
        "amp",
        "averaging",
        "base",
        "checkpoint",
        "optim",
        "ranks",
        "weights",
    ],
)
