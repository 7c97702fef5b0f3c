load("//lib:concept.bzl", "FOLDERS")
load("//tools/build:rules.bzl", "torch_binary", "torch_test")

SCRIPTS = [
    "//:tools/new_case",
    "//tools/env:common.sh",
]

sh_test(
    name = "case_list_test",
    srcs = ["case_list_test.sh"],
    data = [
        "//:docs/case_list.md",
        "//cases:list",
    ],
)

# A case just as tools/new_case writes it, for a report whose address needs every escape.
genrule(
    name = "fresh_case_source",
    srcs = SCRIPTS + ["awkward_url.txt"],
    outs = ["family/fresh_case.cc"],
    cmd = """
        tree=$$(mktemp -d) && trap 'rm -rf "$$tree"' EXIT
        mkdir -p "$$tree/tools/env"
        cp $(location //:tools/new_case) "$$tree/tools" && cp $(location //tools/env:common.sh) "$$tree/tools/env"
        HOME=/ "$$tree/tools/new_case" family/fresh_case --ranks 2 --report "$$(cat $(location awkward_url.txt))" >/dev/null
        cp "$$tree/cases/family/fresh_case.cc" $@
    """,
)

torch_binary(
    name = "fresh_case",
    testonly = True,
    srcs = [":fresh_case_source"],
    deps = ["//harness:main"],
)

sh_test(
    name = "new_case_test",
    srcs = ["new_case_test.sh"],
    data = SCRIPTS + [
        "awkward_url.txt",
        ":fresh_case",
    ],
)

WITH_EXAMPLES = ["//:README.md"] + ["//lib/%s:public_headers" % folder for folder in FOLDERS if folder != "engines"]

genrule(
    name = "examples_source",
    srcs = ["examples_test.cc.in"] + WITH_EXAMPLES,
    outs = ["examples_test.cc"],
    cmd = "$(location with_examples) $(SRCS) >$@",
    tools = ["with_examples"],
)

torch_test(
    name = "examples_test",
    srcs = [":examples_source"],
    deps = [
        "//lib/testing",
        "@ampguard_libraries//:gtest_main",
    ],
)
