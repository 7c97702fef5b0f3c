load("//tools/build:flags.bzl", "bool_flag", "list_flag")

package(default_visibility = ["//visibility:public"])

# tools/tests runs the examples of these pages apart from the others', and tools/consumer those of the first three.
SPECIAL_PAGES = [
    "docs/library/first_program.md",
    "docs/suite/own_cases.md",
    "docs/library/failures.md",
    "docs/suite/audits.md",
    "docs/library/cuda_graphs.md",
    "docs/suite/golden_runs.md",
    "docs/suite/new_case.md",
    "docs/library/ranks.md",
    "docs/suite/scenarios.md",
    "docs/suite/your_loop.md",
]

filegroup(
    name = "other_pages",
    srcs = glob(
        ["docs/**/*.md"],
        allow_empty = True,
        exclude = SPECIAL_PAGES,
    ),
)

exports_files(SPECIAL_PAGES + [
    "README.md",
    "docs/suite/case_list.md",
    "docs/suite/scenario_list.md",
])

# This is the root's part of the source digest.
filegroup(
    name = "build_files",
    srcs = [
        ".bazelversion",
        "BUILD",
        "CMakeLists.txt",
        "MODULE.bazel",
        "WORKSPACE",
        "tools/bazel",
    ] + glob(
        [
            "*.bazelrc",
            ".bazelrc*",
            "cmake/*.cmake",
        ],
        allow_empty = True,
    ),
)

# --config=cuda sets this.
bool_flag(
    name = "cuda",
    build_setting_default = False,
)

# sm_NN embeds machine code and compute_NN embeds PTX, which newer GPUs compile when it is loaded.
list_flag(
    name = "cuda_archs",
    build_setting_default = [
        "sm_75",
        "sm_80",
        "sm_90",
        "compute_90",
    ],
)

# This is off by default, so that a workspace that only uses the library does not pay for all of LibTorch's headers.
bool_flag(
    name = "precompile",
    build_setting_default = False,
)

# This compiles each folder of the library as one file, which is quicker from cold and slower after an edit.
bool_flag(
    name = "unity",
    build_setting_default = False,
)
