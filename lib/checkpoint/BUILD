load("//lib:folder.bzl", "library_folder")

library_folder(
    name = "checkpoint",
    implementation_deps = ["@ampguard_libraries//:json"],
)
