load("//lib:concept.bzl", "concept")
load("//tools/build:rules.bzl", "if_cuda")

concept(
    name = "engines",
    local_defines = ["OMPI_SKIP_MPICXX"],
    uses = [
        "base",
        "ranks",
    ],
    deps = ["@ampguard_mpi//:mpi"] + if_cuda(["@ampguard_libtorch_cuda//:nccl"]),
)

exports_files(
    ["internal/nccl_engine.cc"],
    visibility = ["//lib/testing:__pkg__"],
)
