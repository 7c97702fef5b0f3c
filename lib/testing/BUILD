load("//lib:folder.bzl", "headers")
load("//tools/build:rules.bzl", "digested_sources", "if_cuda", "only_without_cuda", "torch_library")

# This target builds the library's CUDA code, as it is, against the simulator's stand-ins for CUDA's and NCCL's headers.
torch_library(
    name = "on_simulator",
    testonly = True,
    srcs = [
        "//lib/core:internal/cuda_stream.cc",
        "//lib/distributed/engines:nccl_engine.cc",
    ],
    implementation_deps = ["//simulator:cuda"],
    local_defines = ["AMPGUARD_WITH_CUDA"],
    target_compatible_with = only_without_cuda(),
    deps = ["//lib:mpi"],
    alwayslink = True,
)

headers(
    name = "headers",
    testonly = True,
    hdrs = glob(["*.h"]),
)

torch_library(
    name = "testing",
    testonly = True,
    srcs = glob(
        ["*.cc"],
        exclude = ["main.cc"],
    ),
    data = glob([
        "from_python/**",
        "reference/*.json",
        "saved/*",
    ]) + ["@ampguard_mpi//:mpiexec"],
    local_defines = ['AMPGUARD_MPIEXEC=\\"../%s/mpiexec\\"' % package_relative_label("@ampguard_mpi").repo_name] + if_cuda(["AMPGUARD_WITH_CUDA"]),
    unity = True,
    visibility = [
        "//harness:__pkg__",
        "//lib:__subpackages__",
        "//tools/tests:__pkg__",
    ],
    deps = [
        ":headers",
        "//kernels:testing",
        "//lib:mpi",
        "//simulator",
        "@ampguard_libraries//:reproc",
    ] + if_cuda(
        [],
        [":on_simulator"],
    ),
)

torch_library(
    name = "main",
    testonly = True,
    srcs = ["main.cc"],
    visibility = [
        "//harness:__pkg__",
        "//lib:__subpackages__",
    ],
    deps = [
        ":testing",
        "//tools/build:test_digest",
    ],
)

digested_sources(name = "sources")
