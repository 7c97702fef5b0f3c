load("//tools/build:rules.bzl", "digested_sources")
load("//tools/build:script.bzl", "script_test")

exports_files(glob(["*"]))

digested_sources(
    name = "sources",
    more = ["compiler"],
)

script_test(
    name = "install_test",
    src = "install_test.sh",
    data = [
        "bazel.yml",
        "common.sh",
        "compiler",
        "install",
    ],
)
