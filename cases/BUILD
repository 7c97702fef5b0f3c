load("//tools/build:rules.bzl", "digested_sources", "torch_test")

# These leave a core idle for seconds, so their checks are shared between two processes.
LONG_CASES = [
    "overflow/mse_lstm_inf.cc",
    "replicas/rnn_zero_grads.cc",
    "skipping/none_loss_under_amp.cc",
]

# One test for each <family>/<name>.cc. upstream/ is a package of its own, so the glob passes over it.
[
    torch_test(
        name = source.removesuffix(".cc"),
        srcs = [source],
        data = glob(
            [source.removesuffix("cc") + extension for extension in [
                "json",
                "py",
            ]],
            allow_empty = True,
        ),
        shard_count = 2 if source in LONG_CASES else None,
        tags = [source.split("/")[0]],
        deps = [
            "//cases/upstream",
            "//harness:main",
        ],
    )
    for source in glob(["*/*.cc"])
]

CASES = [source.removesuffix(".cc") for source in glob(["*/*.cc"])]

# For tools/case_list.
sh_binary(
    name = "list",
    testonly = True,
    srcs = ["//tools/build:list_cases"],
    args = ["cases/" + case for case in CASES],
    data = CASES,
    tags = ["manual"],
    visibility = ["//tools/tests:__pkg__"],
)

digested_sources(name = "sources")
