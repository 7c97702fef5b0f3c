load("//lib:concept.bzl", "concept")

concept(
    name = "weights",
    uses = [
        "base",
        "checkpoint",
        "ranks",
    ],
)
