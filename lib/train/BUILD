load("//lib:concept.bzl", "concept")

concept(
    name = "train",
    implementation_deps = ["@ampguard_libraries//:json"],
    uses = [
        "amp",
        "averaging",
        "base",
        "buffers",
        "checkpoint",
        "data",
        "diagnose",
        "distributed",
        "optim",
        "ranks",
        "script",
        "state",
        "validation",
        "weights",
    ],
)
