load("//tools/build:rules.bzl", "torch_binary")

torch_binary(
    name = "bench",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = [
            "growth.cc",
            "ranks.cc",
            "whole_step.cc",
        ],
    ),
    deps = [
        "//lib:ampguard",
        "//tools/build:digest",
        "@ampguard_libraries//:cli11",
        "@ampguard_libraries//:json",
    ],
)

torch_binary(
    name = "ranks",
    srcs = ["ranks.cc"],
    deps = [
        "//lib:mpi",
        "@ampguard_mpi//:mpi",
    ],
)

[
    torch_binary(
        name = name,
        srcs = [name + ".cc"],
        deps = ["//lib:ampguard"],
    )
    for name in [
        "growth",
        "whole_step",
    ]
]
