load("//lib:concept.bzl", "concept")

concept(
    name = "validation",
    implementation_deps = ["@ampguard_libraries//:json"],
    uses = [
        "base",
        "checkpoint",
        "data",
        "ranks",
    ],
)
