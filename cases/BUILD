load("//harness:cases.bzl", "ampguard_cases", "case_names")
load("//tools/build:python.bzl", "python_binary")
load("//tools/build:rules.bzl", "digested_sources")

ampguard_cases()

CASES = case_names()

# tools/case_list runs this target.
python_binary(
    name = "list",
    testonly = True,
    args = ["cases/" + case for case in CASES],
    data = CASES,
    module = "ampguard_tools.case_rows",
    tags = ["manual"],
    visibility = ["//tools/tests:__pkg__"],
)

digested_sources(
    name = "sources",
    exclude = [case + ".*" for case in CASES],
)
