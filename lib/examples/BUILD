load("//tools/build:python.bzl", "python_test")
load("//tools/build:rules.bzl", "digested_sources", "torch_binary", "torch_library", "torch_test")

torch_library(
    name = "text",
    srcs = ["text.cc"],
    hdrs = ["text.h"],
    deps = ["//lib:ampguard"],
)

torch_library(
    name = "char_model",
    srcs = ["char_model.cc"],
    hdrs = ["char_model.h"],
    deps = [":text"],
)

[
    torch_binary(
        name = name,
        srcs = [
            name + ".cc",
            "flags.h",
        ],
        deps = [
            ":char_model",
            "@ampguard_libraries//:cli11",
        ] + more,
    )
    for name, more in [
        (
            "char_lstm",
            ["//lib:mpi"],
        ),
        ("trainer_overhead", []),
    ]
]

python_test(
    name = "char_lstm_test",
    src = "char_lstm_test.py",
    data = [
        ":char_lstm",
        "@ampguard_mpi//:mpiexec",
    ],
    env = {
        "CHAR_LSTM": "$(rootpath :char_lstm)",
        "MPIEXEC": "$(rootpath @ampguard_mpi//:mpiexec)",
    },
)

torch_binary(
    name = "gpt",
    srcs = [
        "flags.h",
        "gpt.cc",
    ],
    deps = [
        ":text",
        "//lib:mpi",
        "@ampguard_libraries//:cli11",
    ],
)

python_test(
    name = "gpt_test",
    src = "gpt_test.py",
    data = [
        ":gpt",
        "@ampguard_mpi//:mpiexec",
    ],
    env = {
        "GPT": "$(rootpath :gpt)",
        "MPIEXEC": "$(rootpath @ampguard_mpi//:mpiexec)",
    },
)

torch_library(
    name = "bert",
    srcs = ["bert.cc"],
    hdrs = [
        "bert.h",
        "fine_tune.h",
    ],
    implementation_deps = ["@ampguard_libraries//:json"],
    deps = ["//lib:ampguard"],
)

torch_binary(
    name = "fine_tune",
    srcs = [
        "fine_tune.cc",
        "flags.h",
    ],
    deps = [
        ":bert",
        "@ampguard_libraries//:cli11",
    ],
)

torch_test(
    name = "fine_tune_test",
    srcs = ["fine_tune_test.cc"],
    deps = [
        ":bert",
        "//lib/testing:main",
    ],
)

digested_sources(name = "sources")
