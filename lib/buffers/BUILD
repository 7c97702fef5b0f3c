load("//lib:concept.bzl", "concept")

concept(
    name = "buffers",
    uses = ["base"],
)
