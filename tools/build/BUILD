load(":precompiled_header.bzl", "precompiled_header")
load(":rules.bzl", "TORCH_COPTS", "if_cuda")

package(default_visibility = ["//:__subpackages__"])

config_setting(
    name = "with_cuda",
    flag_values = {"//:cuda": "true"},
)

alias(
    name = "libtorch",
    actual = if_cuda("@ampguard_libtorch_cuda//:libtorch", "@ampguard_libtorch_cpu//:libtorch"),
    visibility = [
        "//cases:__subpackages__",
        "//harness:__subpackages__",
        "//lib:__subpackages__",
        "//simulator:__pkg__",
        "//tools/bench:__pkg__",
        "//tools/tests:__pkg__",
    ],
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
    deps = [
        ":libtorch",
        "@ampguard_libraries//:json",
    ],
)

exports_files([
    "list_cases",
    "source_digest",
])

genrule(
    name = "digest_source",
    srcs = [
        "//cases:sources",
        "//cases/upstream:sources",
        "//harness:sources",
        "//kernels:sources",
        "//lib:sources",
        "//simulator:sources",
    ],
    outs = ["digest.cc"],
    cmd = "$(location source_digest) $@",
    tools = ["source_digest"],
)

cc_library(
    name = "digest",
    srcs = ["digest.cc"],
    hdrs = ["source_digest.h"],
)
