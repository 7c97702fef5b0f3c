workspace(name = "ampguard")

load("//tools/build:dependencies.bzl", "ampguard_dependencies")
load("//tools/build:offline_rules.bzl", "offline_bazel_rules")

offline_bazel_rules()

ampguard_dependencies()
