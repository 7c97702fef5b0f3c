"""What tools/new_case --from writes and refuses. tools/consumer/own_cases builds and runs such a case."""

import errno
import json
import math
import re
import struct
import tracemalloc

import pytest

from . import new_case
from .commands import ROOT, installed, run, status_of
from .recording_file import RecordingFile, crc64

SAVED = ROOT / "lib/testing/saved"
WIDTHS = {"I64": 8, "F32": 4, "U8": 1}
NAMED = ["--include", "models/net.h", "--model", "Net(4)", "--loss", "model->loss(batch)"]


def count(number):
    return "I64", [], struct.pack("<q", number)


def text(data):
    return "U8", [len(data)], data


def floats(*shape, value=1.0):
    return "F32", list(shape), struct.pack("<f", value) * math.prod(shape)


def window(name, batches, rows):
    tensors = {f"{name}/batches": count(batches), f"{name}/is_shrunk": count(name == "shrunk")}
    for batch in range(batches):
        tensors[f"{name}/{batch}/tensor/0"] = floats(rows, 4, value=rows)
        tensors[f"{name}/{batch}/tensor/1"] = floats(1, value=-rows)
        tensors[f"sparse/{name}/{batch}/tensor/1/sizes"] = "I64", [2], struct.pack("<2q", rows, 100)
    return tensors


PLAIN = {"recording": count(1), "step": count(300), "failure": text(b"spike"), "message": text(b"It spiked.")}
PLAIN |= {"model/window/weight": floats(3), "model/empty": floats(0), "sparse/model/table/merged": count(1)}
EXPLAINED = PLAIN | {"explanation": text(b"exp is to blame.")}
WHOLE = EXPLAINED | window("window", 2, 8) | window("shrunk", 1, 2)


def file_with(tensors, **metadata):
    header, data = {"__metadata__": {"ampguard": "2", "crc64": "0" * 16} | metadata}, b""
    for key, (dtype, shape, content) in sorted(tensors.items(), key=lambda item: -WIDTHS[item[1][0]]):
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(content)]}
        data += content
    start = json.dumps(header).encode()
    checksum = b"%016x" % crc64()(start + data, 0)
    return struct.pack("<Q", len(start)) + start.replace(b"0" * 16, checksum, 1) + data


def contents_of(file):
    """Returns the metadata and the tensors, and checks the checksum and the alignment."""
    whole = file.read_bytes()
    start = 8 + int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8:start])
    metadata = header.pop("__metadata__")
    stored = metadata.pop("crc64")
    assert crc64()(whole[8:].replace(stored.encode(), b"0" * 16, 1), 0) == int(stored, 16)
    tensors = {}
    for key, entry in header.items():
        begin, end = (start + offset for offset in entry["data_offsets"])
        assert begin % WIDTHS.get(entry["dtype"], 1) == 0
        tensors[key] = entry["dtype"], entry["shape"], whole[begin:end]
    assert start + sum(len(tensor[2]) for tensor in tensors.values()) == len(whole)
    return metadata, tensors


@pytest.fixture
def project(tmp_path):
    (tmp_path / "team").mkdir()
    return tmp_path / "team"


@pytest.fixture
def call(tmp_path, project, capsys):
    def call(content, *more, status=0, case="nightly/root", root=project / "third_party/ampguard"):
        file = tmp_path / "step-300.safetensors" if isinstance(content, bytes) else content
        if isinstance(content, bytes):
            file.write_bytes(content)
        try:
            actual = status_of(lambda: new_case.main([case, f"--project={project}", f"--from={file}", *more], root))
        except SystemExit as end:
            actual = end.code
        said = "".join(capsys.readouterr())
        assert actual == status, said
        return said

    return call


def formatted_source(project):
    file = project / "cases/nightly/root.cc"
    run(installed("lint") / "bin/clang-format", f"--style=file:{ROOT}/.clang-format", "--dry-run", "--Werror", file)
    source = file.read_text(encoding="ascii")
    assert max(map(len, source.splitlines())) <= 120
    return source


def field_in(source, name):
    """Python reads these escapes as C++ does."""
    literals = re.search(rf'failure\.report\.{name} =((?:\s+".*")+);', source)[1]
    content = "".join(line.strip()[1:-1] for line in literals.splitlines())
    return content.replace("?\\?", "??").encode().decode("unicode_escape")


@pytest.mark.parametrize("file", sorted(SAVED.glob("*_v2.safetensors")), ids=lambda file: file.stem)
def test_the_checksum_is_the_librarys(file):
    assert contents_of(file)[0]["ampguard"] == "2"


def test_the_case_keeps_the_shrunken_window_and_all_else(call, project):
    marks = {"bytewise:model/é": "", "bytewise:shrunk/é": "", "bytewise:window/ü": ""}
    odd = {"model/é": floats(1), "shrunk/é": floats(2), "window/ü": floats(3)}
    said = call(file_with(WHOLE | odd, **marks))
    data = project / "cases/nightly/root.safetensors"
    metadata, tensors = contents_of(data)
    kept = window("window", 1, 2) | {"window/is_shrunk": count(1), "model/é": floats(1), "window/é": floats(2)}
    assert tensors == EXPLAINED | kept
    assert metadata == {"ampguard": "2", "bytewise:model/é": "", "bytewise:window/é": ""}
    assert f"({data.stat().st_size / 1000:.1f} kB)" in said and "weights and your own data" in said
    assert "not shrunk" not in said and "green at once" not in said

    source = formatted_source(project)
    assert "//   micro-batch 0, batch[0]: F32 [2, 4]\n//   micro-batch 0, batch[1]: sparse F32 [2, 100]\nAMPGUARD" in source
    assert (field_in(source, "symptom"), field_in(source, "cause")) == ("It spiked.", "exp is to blame.")
    assert "TORCH_CHECK(false" in source and "marked EDIT" in said

    assert "not shrunk" not in call(data, case="nightly/again")
    assert data.with_stem("again").read_bytes() == data.read_bytes()


@pytest.mark.parametrize("start", [PLAIN, EXPLAINED])
def test_a_window_that_is_not_shrunk_is_kept_whole(call, project, start):
    said = call(file_with(start | window("window", 20, 8)))
    assert contents_of(project / "cases/nightly/root.safetensors")[1] == start | window("window", 20, 8)
    assert "not shrunk" in said and ("may be green at once" in said) == (start is PLAIN)
    source = formatted_source(project)
    assert "and 24 more" in source and field_in(source, "cause")


def test_the_options_leave_nothing_to_edit(call, project):
    said = call(file_with(WHOLE), "--include=<vector>", *NAMED, "--report", "ML-7 é")
    source = formatted_source(project)
    assert '#include <vector>\n\n#include "models/net.h"\n' in source
    assert "auto model = Net(4);" in source and "return model->loss(batch);" in source
    assert "EDIT" not in source + said and "TORCH_CHECK" not in source
    assert field_in(source, "ticket") == "ML-7 é"


TEXTS = [
    (b'a "b" \\n {{ c }} ??/ */\n\tadd_scenario(\nAMPGUARD_LOOP(', None),
    ("é 漢 😀 ".encode() * 40 + b"end", None),
    (b"\xff\x00\x1b[2J\r1" + "\u202e".encode(), r"\xff\x00\x1b[2J\r1\u202e"),
    (b"a " + b"\\" * 301, None),
    (b"word " * 1000, "word " * 400 + " [...]"),
    *((b"x" * length, None) for length in (90, 91, 92, 111, 112, 223)),
    (b"", "Step 300 failed with spike."),
]


@pytest.mark.parametrize(("message", "expected"), TEXTS, ids=range(len(TEXTS)))
def test_the_runs_text_stays_text(call, project, message, expected):
    call(file_with(WHOLE | {"message": text(message)}))
    source = formatted_source(project)
    assert field_in(source, "symptom") == (expected or message.decode())
    assert not re.search(r"\?\?|add_scenario\(|\nAMPGUARD_LOOP", source)


GOOD = file_with(WHOLE)
BAD_FILES = {
    "empty": (b"", "it is truncated"),
    "half a header": (GOOD[:100], "it is truncated"),
    "a byte short": (GOOD[:-1], "it is truncated: it should hold"),
    "a byte long": (GOOD + b"\0", "it is corrupt: it should hold"),
    "changed data": (GOOD[:-1] + b"!", "checksum does not match"),
    "changed name": (GOOD.replace(b'"recording"', b'"recordinG"'), "checksum does not match"),
    "no checksum": (GOOD.replace(b"crc64", b"crc32"), "checksum does not match"),
    "changed place": (GOOD.replace(b"[0, 8]", b"[1, 8]"), "a gap or an overlap"),
    "broken header": (GOOD.replace(b"{", b"[", 1), "its header cannot be read"),
    "newer recording": (file_with(WHOLE | {"recording": count(2)}), "version 2, and this release reads up to version 1"),
    "newer container": (file_with(WHOLE, ampguard="3"), "version '3', and this release reads up to version 2"),
    "no window": (file_with(PLAIN), "lacks the I64 tensor 'window/batches'"),
    "checkpoint": (SAVED / "job_best_v2.safetensors", "it is a checkpoint"),
    "old checkpoint": (SAVED / "bare_bytes_v1.safetensors", "it is a checkpoint"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
    "archive": (SAVED / "optimizer_v1.pt", "zip archive"),
    "text": (b"The loss was NaN.", "not a safetensors file"),
    "other safetensors": (struct.pack("<Q", 2) + b"{}", "ampguard did not write"),
    "missing": (SAVED / "nothing.safetensors", "there is no such file"),
    "folder": (SAVED, "it is a folder"),
}


@pytest.mark.parametrize(("content", "cause"), BAD_FILES.values(), ids=BAD_FILES)
def test_refuses_a_file_with_the_cause(call, project, content, cause):
    said = call(content, status=2)
    assert said.startswith("ampguard: cannot read ") and cause in said
    assert list(project.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(([other], "--from goes with none of") for other in ("--golden", "--loop", "--witness", "--ranks=2")),
        (["--model=Net()"], "or neither"),
        (["--loss=batch[0]"], "or neither"),
        (["--model=", "--loss="], "needs a C++ expression"),
        (["--model=a\nb", "--loss=c"], "needs a C++ expression"),
        *((["--include", header], "needs a header's path") for header in ("", 'a"b', "a\nb", "<a")),
    ],
)
def test_refuses_options(call, project, arguments, message):
    assert message in call(GOOD, *arguments, status=2)
    assert list(project.iterdir()) == []


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_half_way_leaves_nothing(call, project, monkeypatch, error):
    def fail(_, output):
        output.write(b"half")
        raise error

    monkeypatch.setattr(RecordingFile, "write_smallest", fail)
    if isinstance(error, OSError):
        assert "No space left" in call(GOOD, status=2)
    else:
        with pytest.raises(KeyboardInterrupt):
            call(GOOD)
    assert list(project.iterdir()) == []


def test_a_failure_at_the_last_file_takes_the_others_back(call, project):
    (project / "MODULE.bazel").touch()
    (project / "cases/BUILD").mkdir(parents=True)
    assert "cases/BUILD" in call(GOOD, status=2)
    assert [each.name for each in (project / "cases").iterdir()] == ["BUILD"]


def test_a_large_recording_is_never_held_in_memory(call, project, tmp_path):
    large = {"model/large": floats(8 << 20)}
    (tmp_path / "large").write_bytes(file_with(WHOLE | large))
    tracemalloc.start()
    try:
        call(tmp_path / "large")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 << 20
    assert contents_of(project / "cases/nightly/root.safetensors")[1]["model/large"] == large["model/large"]


@pytest.mark.parametrize("marker", ["MODULE.bazel", "WORKSPACE"])
@pytest.mark.parametrize("headers", ['["net.h"]', 'glob(["**/*.h"])'])
def test_a_bazel_project_gets_its_build_file(call, project, marker, headers):
    (project / "models").mkdir()
    for file in (marker, "models/net.h", "loose.h"):
        (project / file).touch()
    (project / "models/BUILD").write_text(f'library(name = "a", hdrs = ["a.h"])\nlibrary(name = "b", hdrs = {headers})')
    said = call(GOOD, *NAMED, "--include=loose.h")
    assert "Wrote cases/BUILD" in said and "need a cc_library that has loose.h" in said
    assert said.endswith("  third_party/ampguard/tools/bazel test //cases:nightly/root\n")
    build = project / "cases/BUILD"
    assert build.read_text().endswith('\nampguard_cases(deps = ["//models:b"])\n')
    run(installed("lint") / "bin/buildifier", "--mode=check", build)

    assert "cases/BUILD" not in call(GOOD, *NAMED, case="nightly/second")
    build.write_text("ampguard_cases()")
    assert 'Add "//models:b" to the deps in cases/BUILD.' in call(GOOD, *NAMED, case="nightly/third")
    build.write_text("# mine")
    assert "Add this to cases/BUILD:" in call(GOOD, case="nightly/fourth")
    assert build.read_text() == "# mine"


def test_a_cmake_project_is_told_what_to_add(call, project):
    assert "no build yet" in call(GOOD, case="nightly/first")
    (project / "CMakeLists.txt").write_text("project(team)")
    said = call(GOOD)
    assert "  ampguard_add_cases()" in said and "-R '^nightly/root/'" in said and "bazel" not in said
    (project / "CMakeLists.txt").write_text("ampguard_add_cases(models)")
    assert "CMakeLists.txt" not in call(GOOD, case="nightly/second")
    assert not (project / "cases/BUILD").exists()


def test_one_of_ampguards_own_needs_no_report(call, project):
    (project / "cases").mkdir()
    for file in ("MODULE.bazel", "CMakeLists.txt", "cases/BUILD"):
        (project / file).write_bytes((ROOT / file).read_bytes())
    said = call(GOOD, root=project)
    assert "Add " not in said and "\n  tools/bazel test //cases:nightly/root\n" in said and "tools/case_list" in said
    assert "report.url" not in formatted_source(project)
