load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")
load("//tools/build:rules.bzl", "COPTS")
load("//tools/build:script.bzl", "script_test")

# The gate reads result files, and links none of the code that it judges.
cc_library(
    name = "judging",
    srcs = glob(
        ["*.cc"],
        exclude = [
            "*_test.cc",
            "main.cc",
        ],
    ),
    hdrs = glob(
        ["*.h"],
        exclude = ["fake_tree.h"],
    ),
    copts = COPTS + ["-O1"],
    linkopts = ["-ldl"],
    deps = ["@ampguard_gate_libraries//:all_of_them"],
)

cc_binary(
    name = "gate",
    srcs = ["main.cc"],
    copts = COPTS,
    deps = [":judging"],
)

cc_test(
    name = "gate_test",
    srcs = ["fake_tree.h"] + glob(["*_test.cc"]),
    copts = COPTS,
    data = glob(["testdata/*"]) + [
        "//:fleet.toml",
        "//tools/build:source_digest",
    ],
    deps = [
        ":judging",
        "@ampguard_libraries//:gtest_main",
    ],
)

script_test(
    name = "scripts_test",
    src = "scripts_test.sh",
    data = [
        "fetch_verdicts",
        "//:tools/gate",
        "//tools/env:common.sh",
    ],
)
