load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")
load("//tools/build:cuda.bzl", "cuda_object")
load("//tools/build:python.bzl", "python_test")
load("//tools/build:rules.bzl", "COPTS", "KERNEL_COPTS", "digested_sources", "if_cuda")

cc_library(
    name = "headers",
    hdrs = glob(["*.h"]),
    textual_hdrs = glob([
        "*.inc",
        "cuda/*.cuh",
        "gpu/*",
    ]),
)

cuda_object(
    name = "cuda_backend",
    src = "cuda/cuda_backend.cu",
    # Keeps `//...` from fetching the CUDA Toolkit in a CPU build.
    tags = ["manual"],
    deps = [":headers"],
)

cc_library(
    name = "kernels",
    srcs = glob(
        [
            "*.cc",
            "cpu/*.cc",
        ],
        exclude = ["**/*_test.cc"],
    ) + if_cuda(
        [":cuda_backend"],
        ["cuda/without_cuda.cc"],
    ),
    hdrs = glob(["cpu/*.h"]),
    copts = KERNEL_COPTS,
    implementation_deps = ["@ampguard_libraries//:highway"],
    textual_hdrs = [
        "cpu/vector_lanes.inc",
        "cpu/vector_loops.cc",
        "cuda/cuda_backend.cu",
    ],
    visibility = [
        "//lib:__subpackages__",
        "//simulator:__pkg__",
    ],
    deps = [":headers"] + if_cuda(["@ampguard_cuda//:runtime"]),
)

cc_library(
    name = "emulator",
    testonly = True,
    srcs = glob(
        ["emulator/*.cc"],
        exclude = ["**/*_test.cc"],
    ),
    hdrs = glob(["emulator/*.h"]),
    copts = KERNEL_COPTS,
    visibility = ["//simulator:__pkg__"],
    deps = [":headers"],
)

cc_library(
    name = "testing",
    testonly = True,
    srcs = glob(
        ["testing/*.cc"],
        exclude = ["testing/main.cc"],
    ),
    hdrs = glob(["testing/*.h"]),
    copts = KERNEL_COPTS,
    visibility = ["//lib/testing:__pkg__"],
    deps = [
        ":emulator",
        ":kernels",
        "//tools/build:build_settings",
        "@ampguard_libraries//:gtest",
        "@ampguard_libraries//:json",
    ],
)

cc_library(
    name = "test_main",
    testonly = True,
    srcs = ["testing/main.cc"],
    copts = COPTS,
    visibility = ["//simulator:__pkg__"],
    deps = [
        ":testing",
        "//tools/build:test_digest",
    ],
)

[
    cc_test(
        name = source.removesuffix(".cc"),
        srcs = [source],
        copts = KERNEL_COPTS,
        deps = [":test_main"],
    )
    for source in glob(["**/*_test.cc"])
]

digested_sources(name = "sources")

python_test(
    name = "compiled_code_test",
    src = "cuda/compiled_code_test.py",
    data = if_cuda([
        ":cuda_backend",
        "@ampguard_cuda//:cuobjdump",
    ]),
    env = if_cuda(
        {
            "CUOBJDUMP": "$(rootpath @ampguard_cuda//:cuobjdump)",
            "OBJECT": "$(rootpath :cuda_backend)",
        },
        {},
    ),
    target_compatible_with = if_cuda(
        [],
        ["@platforms//:incompatible"],
    ),
)
