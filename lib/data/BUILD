load("//lib:concept.bzl", "concept")

concept(
    name = "data",
    uses = [
        "base",
        "checkpoint",
    ],
)
