load("//lib:folder.bzl", "FOLDERS")
load("//tools/build:python.bzl", "python_genrule", "python_test")
load("//tools/build:rules.bzl", "if_cuda", "torch_binary", "torch_test")
load(":examples.bzl", "source_with_examples")

python_test(
    name = "case_list_test",
    src = "case_list_test.py",
    data = [
        "//:docs/suite/case_list.md",
        "//:docs/suite/scenario_list.md",
        "//cases:list",
    ],
)

# This is a case just as tools/new_case writes it, for a report whose address needs every escape.
python_genrule(
    name = "fresh_case_source",
    srcs = ["awkward_url.txt"],
    outs = ["cases/family/fresh_case.cc"],
    command = 'new_case family/fresh_case --project $(RULEDIR) --ranks 2 --report "$$(cat $<)" >/dev/null',
)

torch_binary(
    name = "fresh_case",
    testonly = True,
    srcs = [":fresh_case_source"],
    deps = ["//harness:main"],
)

python_test(
    name = "fresh_case_test",
    src = "fresh_case_test.py",
    data = [
        "awkward_url.txt",
        ":fresh_case",
    ],
)

# This is a loop just as tools/new_case --loop writes it.
python_genrule(
    name = "fresh_loop_source",
    srcs = [],
    outs = ["cases/team/fresh_loop.cc"],
    command = "new_case --loop team/fresh_loop --project $(RULEDIR) >/dev/null",
)

torch_binary(
    name = "fresh_loop",
    testonly = True,
    srcs = [":fresh_loop_source"],
    deps = [
        "//cases:scenarios",
        "//harness:loop_main",
    ],
)

python_test(
    name = "fresh_loop_test",
    src = "fresh_loop_test.py",
    data = [
        ":fresh_loop",
        "//:README.md",
        "//:docs/suite/your_loop.md",
    ],
)

source_with_examples(
    name = "examples_source",
    out = "examples_test.cc",
    files = ["//:README.md"] + ["//lib/%s:public_headers" % folder for folder in FOLDERS],
    template = "examples_test.cc.in",
)

# A page that //:other_pages does not leave out has its examples run here, so a new one cannot be forgotten.
source_with_examples(
    name = "manual_source",
    out = "manual_test.cc",
    files = ["//:other_pages"],
    template = "manual_test.cc.in",
)

[
    torch_test(
        name = name + "_test",
        srcs = [name + "_source"],
        deps = [
            "//lib/testing",
            "@ampguard_libraries//:gtest_main",
        ],
    )
    for name in [
        "examples",
        "manual",
    ]
]

source_with_examples(
    name = "manual_on_cuda_source",
    out = "manual_on_cuda_test.cc",
    files = [
        "//:docs/library/cuda_graphs.md",
        "//:docs/library/ranks.md",
    ],
    template = "manual_on_cuda_test.cc.in",
)

torch_test(
    name = "manual_on_cuda_test",
    srcs = [":manual_on_cuda_source"],
    deps = [
        "//lib/testing",
        "@ampguard_libraries//:gtest_main",
    ] + if_cuda(
        [],
        ["//simulator:cuda"],
    ),
)

source_with_examples(
    name = "manual_case_source",
    out = "manual/new_case.cc",
    files = [
        "//:docs/suite/audits.md",
        "//:docs/suite/new_case.md",
        "//:docs/suite/scenarios.md",
    ],
    template = "manual_case.cc.in",
)

source_with_examples(
    name = "manual_golden_run_source",
    out = "manual/golden_run.cc",
    files = ["//:docs/suite/golden_runs.md"],
    template = "manual_golden_run.cc.in",
)

[
    torch_binary(
        name = name,
        testonly = True,
        srcs = [name + "_source"],
        deps = [
            "//harness:main",
            "//harness/upstream",
        ],
    )
    for name in [
        "manual_case",
        "manual_golden_run",
    ]
]

source_with_examples(
    name = "manual_loop_source",
    out = "manual/your_loop.cc",
    files = ["//:docs/suite/your_loop.md"],
    template = "manual_loop.cc.in",
)

torch_binary(
    name = "manual_loop",
    testonly = True,
    srcs = [":manual_loop_source"],
    deps = [
        "//cases:scenarios",
        "//harness:loop_main",
    ],
)

python_test(
    name = "manual_cases_test",
    src = "manual_cases_test.py",
    data = [
        ":manual_case",
        ":manual_golden_run",
        ":manual_golden_run_source",
        ":manual_loop",
    ],
    env = {"GOLDEN_RUN_SOURCE": "$(execpath :manual_golden_run_source)"},
)
