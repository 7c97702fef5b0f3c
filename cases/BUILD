load("//harness:cases.bzl", "ampguard_cases")
load("//tools/build:rules.bzl", "digested_sources")
load("//tools/build:script.bzl", "script_binary")

# These leave a core idle for seconds.
ampguard_cases(long_cases = [
    "overflow/mse_lstm_inf",
    "replicas/rnn_zero_grads",
    "skipping/none_loss_under_amp",
])

CASES = [source.removesuffix(".cc") for source in glob(["*/*.cc"])]

# For tools/case_list.
script_binary(
    name = "list",
    testonly = True,
    src = "//tools/build:list_cases",
    args = ["cases/" + case for case in CASES],
    data = CASES,
    tags = ["manual"],
    visibility = ["//tools/tests:__pkg__"],
)

digested_sources(name = "sources")
