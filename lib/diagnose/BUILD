load("//lib:concept.bzl", "concept")

concept(
    name = "diagnose",
    uses = [
        "amp",
        "base",
        "data",
    ],
)
