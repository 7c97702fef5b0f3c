load("//tools/build:rules.bzl", "digested_sources", "torch_library")

# Reported arms share these recipes, which have upstream's bugs on purpose.
torch_library(
    name = "upstream",
    testonly = True,
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    unity = True,
    visibility = ["//visibility:public"],
    deps = ["//harness"],
)

digested_sources(name = "sources")
