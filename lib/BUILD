load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/build:rules.bzl", "digested_sources")
load(":concept.bzl", "FOLDERS", "headers")

headers(
    name = "headers",
    hdrs = glob(["*.h"]),
)

cc_library(
    name = "ampguard",
    visibility = ["//visibility:public"],
    deps = [":headers"] + ["//lib/" + folder for folder in FOLDERS if folder != "engines"],
)

# join_ranks(), with MPI and, under --config=cuda, NCCL.
cc_library(
    name = "mpi",
    visibility = ["//visibility:public"],
    deps = [
        ":ampguard",
        "//lib/engines",
    ],
)

# These tests were released as //lib:<name>, which still runs them.
[
    test_suite(
        name = test.split(":")[1],
        tests = [test],
    )
    for test in [
        "//lib/amp:autocast_test",
        "//lib/amp:grad_scaler_test",
        "//lib/amp:recompute_test",
        "//lib/checkpoint:checkpoint_test",
        "//lib/diagnose:diagnoser_test",
        "//lib/optim:allocation_test",
        "//lib/optim:optimizers_test",
        "//lib/parallel:data_parallel_test",
        "//lib/ranks:collectives_test",
        "//lib/train:fault_schedule_test",
        "//lib/train:rank_checkpoint_test",
        "//lib/train:rank_failure_test",
        "//lib/train:rank_training_test",
        "//lib/train:reference_test",
        "//lib/train:resume_test",
        "//lib/train:trainer_test",
    ]
]

digested_sources(
    name = "sources",
    more = ["//lib/%s:sources" % folder for folder in FOLDERS + [
        "examples",
        "testing",
    ]],
)
