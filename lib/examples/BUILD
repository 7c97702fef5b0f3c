load("//tools/build:rules.bzl", "torch_binary", "torch_library")

torch_library(
    name = "char_model",
    srcs = ["char_model.cc"],
    hdrs = ["char_model.h"],
    deps = ["//lib:ampguard"],
)

[
    torch_binary(
        name = name,
        srcs = [name + ".cc"],
        deps = [":char_model"],
    )
    for name in [
        "char_lstm",
        "trainer_overhead",
    ]
]

sh_test(
    name = "char_lstm_test",
    srcs = ["char_lstm_test.sh"],
    args = ["$(rootpath :char_lstm)"],
    data = [":char_lstm"],
)
