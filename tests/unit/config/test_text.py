"""Sizes and encodings."""

import codecs

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchtitan_ext.config.text import detect_encoding, read_text
from torchtitan_ext.errors import UserError
from torchtitan_ext.machine.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [
        ("24GiB", 24 * 2**30),
        ("24 gib", 24 * 2**30),
        ("24G", 24 * 2**30),
        ("24Gi", 24 * 2**30),
        ("24GB", 24 * 10**9),
        ("1.5TB", 15 * 10**11),
        ("4.1GB", 4_100_000_000),
        (" 512\u00a0MiB ", 2**29),
        (".5kib", 512),
        ("4096", 4096),
        ("7B", 7),
    ],
)
def test_sizes(text, size_bytes):
    assert parse_size(text) == size_bytes


@pytest.mark.parametrize("text", ["", "GiB", "-1GiB", "1,5GiB", "24 gigs", "nan", "inf", "23.5", "9" * 5000])
def test_what_is_not_a_size_is_refused(text):
    with pytest.raises(UserError, match="GiB"):
        parse_size(text)


def test_sizes_are_shown_in_the_largest_unit():
    sizes = [0, 1023, 1024, 2**20 - 1, 45 * 2**29, -(2**30)]
    assert list(map(format_size, sizes)) == ["0 B", "1023 B", "1.0 KiB", "1.0 MiB", "22.5 GiB", "-1.0 GiB"]


@settings(derandomize=True, database=None, deadline=None)
@given(st.text() | st.text("0123456789.,-e KMGiB"))
def test_any_text_is_a_size_or_a_clear_error(text):
    try:
        size_bytes = parse_size(text)
    except UserError as error:
        assert repr(text) in str(error)
    else:
        assert parse_size(format_size(size_bytes)) == pytest.approx(size_bytes, rel=0.05)


@pytest.mark.parametrize("text", ["a = 1\nb = 2\n", "Привет, мир\nщи\n", "你好世界一二三\n再见\n", "naïve 🙂\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["# ", "\ufeff"], ids=["ASCII first", "byte order mark"])
def test_every_unicode_encoding_reads_the_same(tmp_path, text, encoding, mark):
    (tmp_path / "file").write_bytes((mark + text.replace("\n", "\r\n")).encode(encoding))
    assert read_text(tmp_path / "file") == mark.removeprefix("\ufeff") + text


def test_a_stray_nul_or_a_cut_character_is_still_utf8():
    assert detect_encoding(b"an ordinary line with one \0 in it\n") == "utf-8"
    assert detect_encoding("a longer line, one \0, and é".encode()[:-1]) == "utf-8"


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_a_legacy_encoding_is_refused_with_its_line(tmp_path, mark):
    (tmp_path / "file").write_bytes(mark + "one\ncafé\n".encode("cp1252"))
    with pytest.raises(UserError, match=r"file:2: .*Save the file as UTF-8"):
        read_text(tmp_path / "file")
