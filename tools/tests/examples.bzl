"""Puts the examples of headers and pages into a source, so that they are compiled and run."""

load("//tools/build:python.bzl", "python_genrule")

def source_with_examples(name, template, files, out):
    """The build fails if one of `files` has an example that `template` does not use."""
    python_genrule(name = name, srcs = [template] + files, outs = [out], command = "examples $(SRCS) >$@")
