"""Stands in for the rule sets that Bazel would download, so that a build needs conda-forge and nothing else."""

_CC_GLOBALS = """load(":native.bzl", "NativeCcInfo", "native_cc_common")
CcInfo = NativeCcInfo
cc_common = native_cc_common
"""

_FIND_CC_TOOLCHAIN = """load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "find_cpp_toolchain", "use_cpp_toolchain")
find_cc_toolchain = find_cpp_toolchain
use_cc_toolchain = use_cpp_toolchain
"""

def _reexport(rules):
    return "".join(["{0} = native.{0}\n".format(name) for name in rules])

def _generated_repository_impl(ctx):
    for path, content in ctx.attr.files.items():
        ctx.file(path, content)

_generated_repository = repository_rule(
    implementation = _generated_repository_impl,
    attrs = {"files": attr.string_dict()},
)

# buildifier: disable=unnamed-macro
def offline_bazel_rules():
    """Declares rules_cc, rules_python, rules_license and bazel_skylib, as far as Bazel's own tools load them."""
    _generated_repository(name = "rules_cc", files = {
        "cc/BUILD": "",
        "cc/defs.bzl": _CC_GLOBALS + _reexport(["cc_binary", "cc_library", "cc_test", "cc_toolchain", "cc_toolchain_suite"]),
        "cc/find_cc_toolchain.bzl": _FIND_CC_TOOLCHAIN,
        "cc/native.bzl": "native_cc_common = cc_common\nNativeCcInfo = CcInfo\n",
    })
    _generated_repository(name = "rules_python", files = {
        "python/BUILD": "",
        "python/defs.bzl": _reexport(["py_binary", "py_library", "py_test"]),
    })
    _generated_repository(name = "rules_license", files = {
        "rules/BUILD": "",
        "rules/license.bzl": "def license(name, **kwargs):\n    native.filegroup(name = name)\n",
    })
    _generated_repository(name = "bazel_skylib", files = {
        "BUILD": "",
        "bzl_library.bzl": "def bzl_library(**kwargs):\n    pass\n",
    })
