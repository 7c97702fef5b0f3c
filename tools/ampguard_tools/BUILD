# Bazel runs a few of these modules, through tools/build/python.bzl. pytest runs the package's own tests without Bazel.
filegroup(
    name = "ampguard_tools",
    srcs = glob(
        [
            "*.py",
            "templates/*.jinja",
        ],
        exclude = ["*_test.py"],
    ),
    visibility = ["//visibility:public"],
)
