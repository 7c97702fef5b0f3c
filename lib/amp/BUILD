load("//lib:concept.bzl", "concept")

concept(
    name = "amp",
    uses = [
        "base",
        "data",
        "optim",
        "step",
        "weights",
    ],
)
