exports_files(glob(["*"]))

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
