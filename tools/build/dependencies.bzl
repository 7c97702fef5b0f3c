"""The repositories that ampguard builds against. Each is installed when a build first needs it."""

load(":case_kinds.bzl", "case_kinds_repository")
load(":libtorch.bzl", "libtorch_repository")
load(":own_sources.bzl", "own_sources_repository")
load(":prefix.bzl", "header_library", "install", "search_flags", "write_build_file")

def _libraries_impl(ctx):
    prefix = install(ctx, "libraries")
    ctx.symlink(prefix.get_child("include"), "include")
    search = search_flags(prefix.get_child("lib"))
    write_build_file(
        ctx,
        header_library("gtest", ["include/gtest/**", "include/gmock/**"], linkopts = search + ["-lgmock", "-lgtest"]),
        header_library("gtest_main", [], linkopts = ["-lgtest_main"], deps = [":gtest"]),
        header_library("cli11", ["include/CLI/**"]),
        header_library("reproc", ["include/reproc/**", "include/reproc++/**"], linkopts = search + ["-lreproc++", "-lreproc"]),
        header_library("highway", ["include/hwy/**"]),
        header_library("json", ["include/nlohmann/**"]),
    )

_libraries_repository = repository_rule(implementation = _libraries_impl)

def _python_impl(ctx):
    # The options are those of tools/env/python.
    ctx.file("python", '#!/bin/sh\nexec "%s/bin/python" -BPs "$@"\n' % install(ctx, "python"))
    ctx.file("BUILD", 'exports_files(["python"])\n')

_python_repository = repository_rule(implementation = _python_impl)

def _mpi_impl(ctx):
    chosen = ctx.getenv("AMPGUARD_MPI_ROOT", "")
    root = ctx.path(chosen) if chosen else install(ctx, "mpi")
    if not root.get_child("include/mpi.h").exists or not root.get_child("lib/libmpi.so").exists:
        fail("AMPGUARD_MPI_ROOT is '%s', which does not hold both include/mpi.h and lib/libmpi.so" % root)
    ctx.symlink(root.get_child("include"), "include")

    # This is a script and not a link, because mpiexec finds its helpers from its own path.
    ctx.file("mpiexec", '#!/bin/sh\nexec "%s/bin/mpiexec" "$@"\n' % root)
    write_build_file(ctx, 'exports_files(["mpiexec"])\n', header_library(
        "mpi",
        ["include/mpi*.h"],
        linkopts = search_flags(root.get_child("lib")) + ["-lmpi"],
    ))

_mpi_repository = repository_rule(implementation = _mpi_impl)

def _cuda_impl(ctx):
    chosen = ctx.getenv("AMPGUARD_CUDA_ROOT", "")
    root = ctx.path(chosen) if chosen else install(ctx, "cuda-toolkit")
    targets = [root.get_child("targets", name) for name in ["x86_64-linux", "sbsa-linux"]]
    targets = [target for target in targets if target.get_child("include/cuda_runtime.h").exists]
    if not targets or not root.get_child("bin/nvcc").exists:
        fail("AMPGUARD_CUDA_ROOT is '%s', which is not a CUDA Toolkit with bin/nvcc and targets/*/include" % root)
    host_compiler = ctx.which("g++")
    if not host_compiler:
        fail("nvcc needs g++ on PATH; install it")

    ctx.symlink(targets[0].get_child("include"), "include")

    # These are scripts and not links, because nvcc finds its parts from its own path, and a changed path has to rebuild the kernels.
    ctx.file("nvcc", '#!/bin/sh\nexec "%s/bin/nvcc" -ccbin "%s" "$@"\n' % (root, host_compiler))
    ctx.file("cuobjdump", '#!/bin/sh\nPATH="{0}/bin:$PATH" exec "{0}/bin/cuobjdump" "$@"\n'.format(root))
    write_build_file(ctx, 'exports_files(["cuobjdump", "nvcc"])\n', header_library(
        "runtime",
        ["include/*.h", "include/*.hpp", "include/crt/**"],
        linkopts = search_flags(targets[0].get_child("lib")) + ["-lcudart"],
    ))

_cuda_repository = repository_rule(implementation = _cuda_impl)

def _variables_impl(ctx):
    values = {name: ctx.getenv(name, "") for name in ["LIBTORCH_ROOT", "AMPGUARD_CUDA_ROOT", "AMPGUARD_MPI_ROOT"]}

    # Bazel's own default is gcc, and that of tools/bazel is the pinned clang, whose path differs between machines.
    if not ctx.getenv("AMPGUARD_PINNED_CC", ""):
        values["CC"] = ctx.getenv("CC", "") or "gcc"
    ctx.file("variables.bzl", "VARIABLES = %r\n" % ["%s=%s" % item for item in sorted(values.items()) if item[1]])
    ctx.file("BUILD", "")

_variables_repository = repository_rule(implementation = _variables_impl)

# buildifier: disable=unnamed-macro
def ampguard_dependencies():
    """Declares the repositories. A WORKSPACE calls it, and so does the extension below for MODULE.bazel."""
    libtorch_repository(name = "ampguard_libtorch_cpu")
    libtorch_repository(name = "ampguard_libtorch_cuda", cuda = True)
    _libraries_repository(name = "ampguard_libraries")
    _python_repository(name = "ampguard_python")
    _mpi_repository(name = "ampguard_mpi")
    _cuda_repository(name = "ampguard_cuda")
    _variables_repository(name = "ampguard_variables")
    own_sources_repository(name = "ampguard_own_sources")
    case_kinds_repository(name = "ampguard_case_kinds")

def _dependencies_impl(ctx):
    ampguard_dependencies()
    is_root = ctx.modules[0].is_root

    # The pins are in tools/env, so a lock file has nothing to add.
    return ctx.extension_metadata(
        root_module_direct_deps = "all" if is_root else [],
        root_module_direct_dev_deps = [],
        reproducible = True,
    )

dependencies = module_extension(implementation = _dependencies_impl)
