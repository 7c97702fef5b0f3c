load("//tools/build:rules.bzl", "digested_sources")

exports_files(glob(["*"]))

digested_sources(
    name = "sources",
    more = ["compiler"],
)
