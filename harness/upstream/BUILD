load("//tools/build:rules.bzl", "digested_sources", "torch_library")

# The recipes that reported arms share. They are faulty on purpose.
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
