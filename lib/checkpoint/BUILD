load("//lib:concept.bzl", "concept")

concept(
    name = "checkpoint",
    implementation_deps = ["@ampguard_libraries//:json"],
    uses = ["base"],
)
