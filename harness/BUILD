load("//tools/build:rules.bzl", "digested_sources", "torch_library", "torch_test")

torch_library(
    name = "harness",
    testonly = True,
    srcs = glob(
        ["*.cc"],
        exclude = [
            "*_test.cc",
            "main.cc",
        ],
    ),
    hdrs = glob(["*.h"]),
    unity = True,
    visibility = ["//visibility:public"],
    deps = [
        "//lib/testing",
        "//tools/build:digest",
    ],
)

torch_library(
    name = "main",
    testonly = True,
    srcs = ["main.cc"],
    visibility = ["//visibility:public"],
    deps = [":harness"],
)

[
    torch_test(
        name = source.removesuffix(".cc"),
        srcs = [source],
        deps = [
            ":harness",
            "//lib/testing:main",
        ],
    )
    for source in glob(["*_test.cc"])
]

digested_sources(name = "sources")
