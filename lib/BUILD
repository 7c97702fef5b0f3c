load("//tools/build:rules.bzl", "digested_sources", "if_cuda", "only_without_cuda", "torch_library", "torch_test")

# Puts this folder's headers at <ampguard/...>.
cc_library(
    name = "headers",
    hdrs = glob(
        ["**/*.h"],
        exclude = ["testing/**"],
    ),
    include_prefix = "ampguard",
    strip_include_prefix = "/lib",
)

torch_library(
    name = "ampguard",
    srcs = glob(
        ["**/*.cc"],
        exclude = [
            "**/*_test.cc",
            "engines/**",
            "testing/**",
        ],
    ),
    local_defines = if_cuda(["AMPGUARD_WITH_CUDA"]),
    visibility = ["//visibility:public"],
    deps = [
        ":headers",
        "//kernels",
    ],
)

# join_ranks(), with MPI and, under --config=cuda, NCCL.
torch_library(
    name = "mpi",
    srcs = glob(
        ["engines/*.cc"],
        exclude = ["**/*_test.cc"],
    ),
    local_defines = ["OMPI_SKIP_MPICXX"] + if_cuda(["AMPGUARD_WITH_CUDA"]),
    visibility = ["//visibility:public"],
    deps = [
        ":ampguard",
        "@ampguard_mpi//:mpi",
    ] + if_cuda(["@ampguard_libtorch_cuda//:nccl"]),
)

# The library's code for CUDA, as it is, against the simulator's stand-ins for CUDA's and NCCL's headers.
torch_library(
    name = "on_simulator",
    testonly = True,
    srcs = [
        "engines/nccl_engine.cc",
        "internal/cuda_stream.cc",
    ],
    implementation_deps = ["//simulator:cuda"],
    local_defines = ["AMPGUARD_WITH_CUDA"],
    target_compatible_with = only_without_cuda(),
    deps = [":mpi"],
    alwayslink = True,
)

cc_library(
    name = "testing_headers",
    testonly = True,
    hdrs = glob(["testing/*.h"]),
    include_prefix = "ampguard",
    strip_include_prefix = "/lib",
)

torch_library(
    name = "testing",
    testonly = True,
    srcs = glob(["testing/*.cc"]),
    data = glob(["testing/reference/*.json"]) + ["@ampguard_mpi//:mpiexec"],
    local_defines = ['AMPGUARD_MPIEXEC=\\"../ampguard_mpi/mpiexec\\"'] + if_cuda(["AMPGUARD_WITH_CUDA"]),
    visibility = ["//harness:__pkg__"],
    deps = [
        ":ampguard",
        ":mpi",
        ":testing_headers",
        "//kernels:testing",
        "//simulator",
    ] + if_cuda(
        [],
        [":on_simulator"],
    ),
)

[
    torch_test(
        name = source.split("/")[-1].removesuffix(".cc"),
        srcs = [source],
        data = glob(["testing/saved/*"]),
        env_inherit = [
            "AMPGUARD_FAULT_RUNS",
            "AMPGUARD_REFERENCE_DIR",
        ],
        deps = [
            ":testing",
            "@ampguard_libraries//:gtest_main",
        ],
    )
    for source in glob(["**/*_test.cc"])
]

digested_sources(name = "sources")
