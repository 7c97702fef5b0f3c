"""Results as runners pack them, and as they get damaged."""

import io
import locale
import zipfile

import libarchive
import pytest

from .fake_tree import FORMAT, arm
from .files import MAX_FILE_BYTES


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def test_names_each_unreadable_file_and_never_passes(tree):
    tree.second_is()
    whole = tree.read("results/test.xml")

    def changed(**changes):
        return tree.xml(tree.record("one/first", **changes))

    for content, cause in [
        ("", "it is empty"),
        (whole[:-5], "it is truncated or malformed"),
        ("PASSED", "it is truncated or malformed"),
        ("<html/>", "it is not a GoogleTest or JUnit file"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><testsuite/>', "it has a DOCTYPE"),
        (changed(format=FORMAT - 1), f"it has format {FORMAT - 1}, and this gate reads {FORMAT}"),
        (changed(format=FORMAT + 1), f"it has format {FORMAT + 1}"),
        (changed(status="fine"), "unknown status 'fine'"),
        (changed(backend="gpu"), "there is no back end named gpu"),
        (changed(backend="cuda"), "it claims a cuda run but names no GPU"),
        (changed(checks=[]), "check a is not one of its case's"),
        (changed(fixed=arm([7])), "Expected `array`, got `int` - at `$.fixed.steps[0]`"),
        (changed(exception=None), "Expected `str`, got `null` - at `$.exception`"),
        (changed(case="no/such"), "this tree has no case no/such"),
        (changed(more="deep").replace("&quot;deep&quot;", "[" * 40 + "]" * 40), "it is nested too deeply"),
        (changed(more="deep").replace("&quot;deep&quot;", "[" * 100_000), "maximum recursion depth"),
        (whole + " " * MAX_FILE_BYTES, "it is over the limit of 64 MiB"),
    ]:
        tree.write("results/bad.xml", content)
        assert tree.judge() == 2, content[:200]
        assert f"bad.xml: {cause}" in tree.output
        assert tree.verdict["verdict"] == "block"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_reads_a_file_with_a_byte_order_mark(tree, encoding):
    tree.write("results/test.xml", f"{tree.xml(*tree.both())}\r\n".encode(encoding))
    assert tree.judge() == 0


def test_reads_the_bundles_archive_but_not_half_of_it(tree):
    tree.second_is()
    tree.shell("tar -czf all.tar.gz results && head -c 300 all.tar.gz > half.tar.gz")
    assert tree.gate("--require", "cpu", "--results", "all.tar.gz") == 0
    assert tree.gate("--require", "cpu", "--results", "half.tar.gz") == 2
    assert "half.tar.gz: the archive cannot be read" in tree.output


def test_no_beginning_of_a_zip_file_passes_for_the_whole(tree):
    whole = zipped({"a.xml": tree.xml(*tree.both()), "b.xml": tree.xml(*tree.both("cpu", "regressed"))})
    second_file = whole.index(b"PK\x03\x04", 1)
    for length in (0, second_file, second_file + 2, second_file + 40):
        tree.write("results/all.zip", whole[:length])
        assert tree.judge() == 2, length


def pack_with_libarchive(name, *formats):
    with libarchive.file_writer(f"results/b/{name}", *formats) as archive:
        archive.add_files("größe")


def pack_as_an_artifact(tree):
    tree.shell("tar --format=pax -czf inner.tar.gz größe")
    tree.write("results/b/artifact.zip", zipped({"ampguard-results.tar.gz": (tree.root / "inner.tar.gz").read_bytes()}))


def pack_without_folders(tree):
    files = {f"{case}/test.xml": tree.read(f"größe/cases/{case}/cpu.xml") for case in ("one/first", "two/second")}
    tree.write("results/b/all.zip", zipped(files))


@pytest.mark.parametrize("status", ["verified", "regressed"])
@pytest.mark.parametrize(
    "pack",
    [
        lambda tree: tree.shell("ln -s ../../größe results/b/link && ln -s .. results/b/up"),
        lambda tree: tree.shell("tar -cf results/b/all.tar größe && echo | gzip > results/b/build.log.gz"),
        lambda tree: tree.shell("ln -s x größe/latest.log && tar -czf results/b/all.tar.gz.1 größe"),
        lambda tree: tree.shell("LC_ALL=C.UTF-8 tar --format=pax -czf results/b/all.TGZ größe"),
        lambda tree: pack_with_libarchive("all.7z", "7zip"),
        lambda tree: pack_with_libarchive("all.tar.zst", "pax", "zstd"),
        pack_as_an_artifact,
        pack_without_folders,
    ],
)
def test_a_runner_is_read_however_it_was_packed(tree, pack, status):
    tree.write_runner("results/a")
    tree.write_runner("größe", change=lambda _: {"status": status})
    tree.write("größe/cases/one/first/._cpu.xml", "what macOS adds")
    (tree.root / "results/b").mkdir()
    locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    pack(tree)
    locale.setlocale(locale.LC_CTYPE, "C")
    assert tree.judge("--repeat", 2) == (0 if status == "verified" else 1)
    assert tree.status("one/first") == ("verified" if status == "verified" else "flaky")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("ln -s nowhere results/link", "it does not exist"),
        ("ln -s loop results/loop", "it does not exist"),
        ("mkfifo results/pipe.xml", "it is not a file"),
        ("ln -s elsewhere link && tar -cf results/link.tar link results/a", "is a link; pack what it leads to"),
        ("echo > results/half.zip", "the archive cannot be read"),
        ("tar -cf results/logs.tar lib", "it holds no result files"),
        ("tar -cf 1.tar results && for n in 1 2 3; do tar -cf $((n + 1)).tar $n.tar; done; mv 4.tar results", "too deeply"),
    ],
)
def test_a_runner_that_cannot_be_read_is_refused(tree, command, cause):
    tree.write_runner("results/a")
    tree.shell(command)
    assert tree.judge() == 2
    assert cause in tree.output


@pytest.mark.parametrize(
    ("name", "formats", "options", "old", "new"),
    [
        ("all.zip", "zip", "compression=store", b"because", b"becausE"),
        ("all.7z", "7zip", "compression=store", b"because", b"becausE"),
        ("all.tar", "ustar", "", b"two/second/cpu.xml", b"two/second/cpu.txt"),
    ],
)
def test_an_archive_whose_checksum_is_wrong_is_refused(tree, name, formats, options, old, new):
    tree.write_runner("results")
    with libarchive.file_writer(name, formats, options=options) as archive:
        archive.add_files("results")
    assert tree.judge("--results", name) == 0
    tree.write(name, (tree.root / name).read_bytes().replace(old, new))
    assert tree.judge("--results", name) == 2
    assert f"{name}: the archive cannot be read" in tree.output


def test_the_limits_hold_for_what_an_archive_unpacks_to(tree, monkeypatch):
    tree.second_is()
    with zipfile.ZipFile("results/big.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("big.xml", " " * (MAX_FILE_BYTES + 1))
    assert tree.judge() == 2
    assert "big.zip: it is over the limit of 64 MiB" in tree.output
    tree.remove("results/big.zip")
    monkeypatch.setattr("ampguard_tools.gate.inputs.MAX_TOTAL_BYTES", 100)
    assert tree.judge() == 2
    assert "over the limit of 2 GiB in all" in tree.output


def test_bazels_archive_of_logs_may_hold_no_results(tree):
    tree.second_is()
    tree.write("results/test.outputs/outputs.zip", zipped({"rank0.log": "text"}))
    assert tree.judge() == 0
