load("//harness:cases.bzl", "ampguard_cases", "case_names")
load("//tools/build:python.bzl", "python_binary")
load("//tools/build:rules.bzl", "digested_sources")

# These cases would leave a core idle for seconds, so each runs in two shards.
ampguard_cases(long_cases = [
    "overflow/mse_lstm_inf",
    "replicas/rnn_zero_grads",
    "skipping/none_loss_under_amp",
])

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

digested_sources(name = "sources")
