load("//lib:folder.bzl", "library_folder")
load("//tools/build:rules.bzl", "if_cuda")

# This is a library of its own, so that a program which joins no ranks needs neither MPI nor NCCL.
library_folder(
    name = "engines",
    local_defines = ["OMPI_SKIP_MPICXX"],
    deps = [
        "//lib/distributed",
        "@ampguard_mpi//:mpi",
    ] + if_cuda(["@ampguard_libtorch_cuda//:nccl"]),
)

exports_files(
    ["nccl_engine.cc"],
    visibility = ["//lib/testing:__pkg__"],
)
