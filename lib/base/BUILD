load("//lib:concept.bzl", "concept")

concept(
    name = "base",
    deps = ["//kernels"],
)

exports_files(
    ["internal/cuda_stream.cc"],
    visibility = ["//lib/testing:__pkg__"],
)
