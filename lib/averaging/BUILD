load("//lib:concept.bzl", "concept")

concept(
    name = "averaging",
    uses = [
        "base",
        "data",
    ],
)
