load("//lib:concept.bzl", "concept")

concept(
    name = "state",
    implementation_deps = ["@ampguard_libraries//:json"],
    uses = [
        "amp",
        "averaging",
        "base",
        "buffers",
        "checkpoint",
        "data",
        "optim",
        "ranks",
        "weights",
    ],
)
