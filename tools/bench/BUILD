load("//tools/build:rules.bzl", "torch_binary")

torch_binary(
    name = "bench",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    deps = [
        "//lib:ampguard",
        "//tools/build:digest",
        "@ampguard_libraries//:json",
    ],
)
