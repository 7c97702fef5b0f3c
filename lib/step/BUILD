load("//lib:concept.bzl", "concept")

concept(
    name = "step",
    uses = ["base"],
)
