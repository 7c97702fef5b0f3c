load("//lib:folder.bzl", "library_folder")

library_folder(
    name = "core",
    deps = ["//kernels"],
)

exports_files(
    ["internal/cuda_stream.cc"],
    visibility = ["//lib/testing:__pkg__"],
)
