load("//tools/build:rules.bzl", "digested_sources")

exports_files(glob(["*"]))

digested_sources(
    name = "sources",
    more = ["compiler"],
)

sh_test(
    name = "install_test",
    srcs = ["install_test.sh"],
    data = [
        "bazel.yml",
        "common.sh",
        "compiler",
        "install",
    ],
)
