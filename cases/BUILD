load("//tools/build:rules.bzl", "digested_sources", "torch_test")

# One test for each <family>/<name>.cc. upstream/ is a package of its own, so the glob passes over it.
[
    torch_test(
        name = source.removesuffix(".cc"),
        srcs = [source],
        tags = [source.split("/")[0]],
        deps = [
            "//cases/upstream",
            "//harness:main",
        ],
    )
    for source in glob(["*/*.cc"])
]

digested_sources(name = "sources")
