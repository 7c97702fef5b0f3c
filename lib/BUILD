load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/build:rules.bzl", "digested_sources")
load(":folder.bzl", "FOLDERS", "headers")

headers(
    name = "headers",
    hdrs = glob(["*.h"]),
)

cc_library(
    name = "ampguard",
    visibility = ["//visibility:public"],
    deps = [":headers"] + ["//lib/" + folder for folder in FOLDERS],
)

# join_ranks(), with MPI and, under --config=cuda, NCCL.
cc_library(
    name = "mpi",
    visibility = ["//visibility:public"],
    deps = [
        ":ampguard",
        "//lib/distributed/engines",
    ],
)

digested_sources(
    name = "sources",
    more = ["//lib/%s:sources" % folder for folder in FOLDERS + [
        "distributed/engines",
        "examples",
        "testing",
    ]],
)
