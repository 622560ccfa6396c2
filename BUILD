# Third-party packages come from the Python on PATH: activate .venv, or use `make test-bazel`.

py_library(
    name = "fedtrain",
    srcs = glob(["fedtrain/**/*.py"]),
    data = glob([
        "fedtrain/**/*.html",
        "fedtrain/data/digits/*",
    ]),
    imports = ["."],
    visibility = ["//visibility:public"],
)

py_binary(
    name = "fedtrain_command",
    srcs = ["fedtrain/__main__.py"],
    main = "fedtrain/__main__.py",
    deps = [":fedtrain"],
)

[
    py_binary(
        name = source[len("experiments/"):-len(".py")],
        srcs = [source],
        main = source,
        deps = [":fedtrain"],
    )
    for source in glob(["experiments/*.py"])
]

py_library(
    name = "test_code",
    testonly = True,
    srcs = glob(["tests/**/*.py"]),
    data = ["pyproject.toml"],
    deps = [":fedtrain"],
)

# Tests that need nothing outside the sandbox. `make test` runs them all.
[
    py_test(
        name = name,
        srcs = ["tests/bazel_main.py"],
        args = files,
        main = "tests/bazel_main.py",
        deps = [":test_code"],
    )
    for name, files in {
        "architectures_test": ["tests/models/test_architectures.py"],
        "flags_test": ["tests/cli/test_flags.py"],
        "loop_test": ["tests/recovery/test_loop.py"],
    }.items()
]
