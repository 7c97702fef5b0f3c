load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/build:rules.bzl", "KERNEL_COPTS", "digested_sources", "if_cuda", "only_without_cuda", "torch_library", "torch_test")

# Takes the place of the headers of CUDA, NCCL and c10_cuda.
cc_library(
    name = "stand_in_headers",
    testonly = True,
    hdrs = glob(["cuda/include/**/*.h"]),
    strip_include_prefix = "cuda/include",
)

cc_library(
    name = "core",
    testonly = True,
    srcs = glob(["core/*.cc"]),
    hdrs = glob(["core/*.h"]) + ["simulator.h"],
    copts = KERNEL_COPTS,
    deps = ["//kernels:emulator"],
)

# What is compiled against this runs on the simulated devices. It replaces the weak definitions of a build without CUDA.
cc_library(
    name = "cuda",
    testonly = True,
    srcs = glob(["cuda/*.cc"]),
    hdrs = glob(["cuda/*.h"]),
    copts = KERNEL_COPTS,
    target_compatible_with = only_without_cuda(),
    visibility = [
        "//lib/testing:__pkg__",
        "//tools/tests:__pkg__",
    ],
    deps = [
        ":core",
        ":stand_in_headers",
        "//kernels",
        "@ampguard_libraries//:gtest",
    ],
    alwayslink = True,
)

torch_library(
    name = "torch",
    testonly = True,
    srcs = glob(["torch/*.cc"]),
    hdrs = glob(["torch/*.h"]),
    target_compatible_with = only_without_cuda(),
    unity = True,
    deps = [":core"],
)

cc_library(
    name = "simulator",
    testonly = True,
    srcs = if_cuda(["absent.cc"]),
    hdrs = ["simulator.h"],
    copts = KERNEL_COPTS,
    visibility = ["//lib/testing:__pkg__"],
    deps = if_cuda(
        [],
        [
            ":cuda",
            ":torch",
        ],
    ),
)

[
    torch_test(
        name = source.removesuffix(".cc"),
        srcs = [source],
        target_compatible_with = only_without_cuda(),
        deps = [
            ":simulator",
            "//kernels:test_main",
        ],
    )
    for source in glob(["*_test.cc"])
]

digested_sources(name = "sources")
