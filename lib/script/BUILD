load("//lib:concept.bzl", "concept")

concept(
    name = "script",
    uses = ["base"],
)
