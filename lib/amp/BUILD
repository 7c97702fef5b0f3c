load("//lib:folder.bzl", "library_folder")

library_folder(name = "amp")
