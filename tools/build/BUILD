load("@rules_cc//cc:defs.bzl", "cc_library")
load(":build_settings.bzl", "build_settings_source")
load(":precompiled_header.bzl", "precompiled_header")
load(":rules.bzl", "TORCH_COPTS", "digested_sources", "if_cuda")

package(default_visibility = ["//:__subpackages__"])

config_setting(
    name = "with_cuda",
    flag_values = {"//:cuda": "true"},
)

config_setting(
    name = "with_gcc",
    flag_values = {"@bazel_tools//tools/cpp:compiler": "gcc"},
    visibility = ["//visibility:public"],
)

config_setting(
    name = "with_unity",
    flag_values = {"//:unity": "true"},
    visibility = ["//visibility:public"],
)

alias(
    name = "libtorch",
    actual = if_cuda("@ampguard_libtorch_cuda//:libtorch", "@ampguard_libtorch_cpu//:libtorch"),
    visibility = ["//visibility:public"],
)

precompiled_header(
    name = "libtorch_headers",
    copts = TORCH_COPTS,
    headers = ["torch/torch.h"],
    deps = [":libtorch"],
)

precompiled_header(
    name = "test_headers",
    copts = TORCH_COPTS,
    headers = [
        "torch/torch.h",
        "filesystem",
        "nlohmann/json.hpp",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":libtorch",
        "@ampguard_libraries//:json",
    ],
)

exports_files([
    "build_settings.cc.in",
    "file_hashes",
    "source_digest",
])

build_settings_source(name = "build_settings_source")

cc_library(
    name = "build_settings",
    srcs = [":build_settings_source"],
    hdrs = ["build_settings.h"],
)

digested_sources(name = "sources")

SOURCES = [
    ":sources",
    "//:build_files",
    "//harness:sources",
    "//harness/upstream:sources",
    "//kernels:sources",
    "//lib:sources",
    "//simulator:sources",
    "//tools/env:sources",
]

genrule(
    name = "digest_source",
    srcs = SOURCES + ["//cases:sources"],
    outs = ["digest.cc"],
    cmd = "$(location source_digest) $@",
    tools = ["source_digest"],
)

genrule(
    name = "test_digest_source",
    srcs = SOURCES,
    outs = ["test_digest.cc"],
    cmd = "$(location source_digest) --tests $@",
    tools = ["source_digest"],
)

[
    cc_library(
        name = name,
        srcs = [name + ".cc"],
        hdrs = ["source_digest.h"],
    )
    for name in [
        "digest",
        "test_digest",
    ]
]
