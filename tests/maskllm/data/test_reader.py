import bz2
import csv
import glob
import gzip
import io
import json
import lzma
import os
import pickle
import re
import shutil
import subprocess
import sys
import tarfile
import unicodedata

import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskllm.data import check_sources, read_documents, read_prompts
from maskllm.data.text import fields, json_records, plain_text, streams
from maskllm.errors import UserError
from support.data import jsonl, options

TEXTS = ['Café, "crème"; and more', "Two\nlines\twith\ttabs", "It’s the last"]  # noqa: RUF001
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(separator=",", header=("id", "text"), **settings):
    out = io.StringIO()
    rows = [[record[name.strip().lower()] for name in header] for record in RECORDS]
    csv.writer(out, delimiter=separator, lineterminator="\n", **settings).writerows([header, *rows])
    return out.getvalue()


def texts(*data, **settings):
    return [document.text for document in read_documents(options(*data, **settings))]


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


SAVINGS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "ctrl-z": lambda text: (text + "\x1a").encode(),
    "gzip": lambda text: gzip.compress(text[:20].encode()) + gzip.compress(text[20:].encode()),
    "bz2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "pzstd": lambda text: b"\x50\x2a\x4d\x18\0\0\0\0" + pyarrow.compress(text.encode(), "zstd", True),
    "zstd": lambda text: b"".join(pyarrow.compress(t.encode(), "zstd", True) for t in (text[:9], text[9:])),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_every_way_of_saving_gives_the_same_text(tmp_path, saving):
    folder = tmp_path / "mes données [1]"
    folder.mkdir()
    prose = "\n\n".join(TEXTS) + "\n"
    assert texts(saved(folder / "a.TXT", SAVINGS[saving](prose))) == [prose]
    assert texts(saved(folder / "a.jsonl", SAVINGS[saving](LINES))) == TEXTS
    assert texts(saved(folder / "a.csv", SAVINGS[saving](table()))) == TEXTS


LAYOUTS = {
    "blank lines.jsonl": "\n" + LINES.replace("}\n", "}\n \n"),
    "joined.jsonl": LINES.replace("}\n", "}", 1).replace("}\n", "}\n\ufeff"),
    "commas.jsonl": LINES.replace("}\n", "},\n"),
    "no text in some.jsonl": '{"text": null}\n{"text": " "}\n' + LINES,
    "array.json": json.dumps(RECORDS),
    "indented array.jsonl": json.dumps(RECORDS, indent=2),
    "indented.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=1),
    "pandas.json": pandas.DataFrame(RECORDS).to_json(),
    "pandas one column.json": pandas.DataFrame({"text": TEXTS}).to_json(indent=1),
    **{f"pandas {o}.json": pandas.DataFrame(RECORDS).to_json(orient=o) for o in ("split", "index", "table")},
    "an array a line.jsonl": f"{json.dumps(RECORDS[:2])}\n{json.dumps(RECORDS[2:])}\n",
    "strings.json": json.dumps(TEXTS),
    "other names.jsonl": LINES.replace('"text"', '"Text"', 1).replace('"text"', '"content"'),
    "semicolons.csv": table(";", quoting=csv.QUOTE_ALL),
    "sep line.csv": "sep=;\n" + table(";"),
    "titles.csv": "Harbour report,\n,\n# Exported today\n" + table(header=("ID", "Text ")) + ",\n,\n",
    "one column.csv": table(";", header=("text",)),
    "joined.csv": table().replace("\n1,", "\nid,text\n1,"),
    "comma in a name.csv": table(";").replace("id;", "id, from 0;"),
    "tabs.tsv": table("\t"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_text(tmp_path, name):
    assert texts(saved(tmp_path / name, LAYOUTS[name])) == TEXTS


def test_a_tsv_file_without_quoting_keeps_its_quotation_marks(tmp_path):
    assert texts(saved(tmp_path / "a.tsv", 'id\ttext\n1\t"Go," she said\n2\t"Yes\n3\tNo\n')) == [
        '"Go," she said',
        '"Yes',
        "No",
    ]


@pytest.mark.parametrize("before", [0, 30_000], ids=["at the start", "far down"])
def test_a_quotation_over_several_rows_is_ambiguous(tmp_path, before):
    rows = ["Some words."] * before + ['"It was dark.', "The wind rose.", 'We went home."', "The end."]
    with pytest.raises(UserError, match=f"line {before + 2}: quotation marks may join"):
        texts(saved(tmp_path / "a.tsv", "id\ttext\n" + "".join(f"{n}\t{r}\n" for n, r in enumerate(rows))))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-be", "utf-16-le"])
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.txt"])
def test_an_encoding_without_a_mark_must_be_named(tmp_path, name, encoding):
    content = {"a.csv": table(), "a.jsonl": LINES, "a.txt": TEXTS[0]}[name]
    path = saved(tmp_path / name, content.encode(encoding))
    with pytest.raises(UserError, match="--encoding"):
        texts(path)
    assert texts(path, encoding=encoding) == TEXTS[: 1 if name == "a.txt" else 3]


def test_text_stays_as_it_is_written(tmp_path):
    assert texts(jsonl(tmp_path / "a.jsonl", ["{}", "[]"])) == ["{}", "[]"]
    text = unicodedata.normalize("NFD", TEXTS[0])
    assert texts(saved(tmp_path / "a.txt", text)) == [text]


@pytest.mark.parametrize("block", [1, 7, 1000])
@pytest.mark.parametrize("indent", [None, 2])
def test_reading_goes_on_at_the_record_after_a_fault(tmp_path, monkeypatch, caplog, indent, block):
    monkeypatch.setattr(json_records, "_BLOCK", block)
    first, second, third = (json.dumps(record, indent=indent) + "\n" for record in RECORDS)
    path = saved(tmp_path / "a.json", (first + second.replace(":", "", 1) + third) * 2)
    assert texts(path, skip_bad=True) == TEXTS[::2] * 2
    height = first.count("\n")
    assert re.findall(r"line (\d+)", caplog.text) == [str(1 + height), str(1 + 4 * height)]


def test_zstd_with_a_long_window(tmp_path):
    block = (len(LINES.encode()) << 3 | 1).to_bytes(3, "little") + LINES.encode()  # stored, and the last
    frame = b"\x28\xb5\x2f\xfd\x00" + bytes([31 - 10 << 3])
    assert texts(saved(tmp_path / "a.jsonl.zst", frame + block)) == TEXTS


def test_a_text_file_is_read_only_as_far_as_it_is_needed(tmp_path):
    path = saved(tmp_path / "a.txt", b"some words\n" * 100_000 + b"\xc3\xa9\xff")
    (limited,), (longest,) = texts(path, max_tokens=1000), read_documents(options(path), longest=35_000)
    assert limited == longest.text and 35_000 < len(limited) < 300_000


def test_prompts_need_no_answer(tmp_path):
    asked = turns(user="Q")
    records = [{"prompt": "a"}, {"question": "b", "answer": 1}, {"prompt": "c", "completion": "d"}]
    records += [{"text": "e"}, {"messages": asked}, {"instruction": "Q"}, {"prompt": asked}]
    files = jsonl(tmp_path / "a.jsonl", records), saved(tmp_path / "b.txt", "f\n\ng\r\n")
    found = [record.messages or (record.prompt, record.text) for record in read_prompts(options(*files))]
    assert found == [("a", ""), ("b", "1"), ("c", "d"), (None, "e"), *[asked] * 3, ("f", ""), ("g", "")]


def turns(**said):
    return [{"role": role.rstrip("_"), "content": text} for role, text in said.items()]


@pytest.mark.parametrize(
    ("record", "chat", "pair"),
    [
        ({"context": "C", "question": "Q", "answer": "A"}, None, ("C\n\nQ", "A")),
        (
            {"prompt": "Q", "input": "I", "passage": ["C", "D"], "output": "A"},
            None,
            ("I\n\nC\n\nD\n\nQ", "A"),
        ),
        ({"input": "Q", "context": "C", "label": 0}, None, ("C\n\nQ", "0")),
        ({"query": "Q", "response": {"é": True}, "label": "x"}, None, ("Q", '{"é": true}')),
        (
            {"system": "S", "prompt": "Q", "answer": "A"},
            turns(system="S", user="Q", assistant="A"),
            ("S\n\nQ", "A"),
        ),
        (
            {"history": [["P", "B"]], "question": "Q", "answer": "A"},
            turns(user="P", assistant="B", user_="Q", assistant_="A"),
            ("P\n\nB\n\nQ", "A"),
        ),
        (
            {"instruction": "Q", "input": "I", "context": "C", "output": "A"},
            turns(user="Q\n\nI\n\nC", assistant="A"),
            None,
        ),
        ({"messages": turns(user="Q"), "response": "A"}, turns(user="Q", assistant="A"), None),
    ],
)
def test_a_prompt_keeps_all_its_fields(tmp_path, record, chat, pair):
    data = options(jsonl(tmp_path / "a.jsonl", [record]))
    for (found,) in (read_documents(data), read_prompts(data)):
        plain = found.without_chat()
        assert found.messages == chat and (None if plain.messages else (plain.prompt, plain.text)) == pair
    assert found.raw == record


@pytest.mark.parametrize("field", ["text_field", "prompt_field"])
def test_prompts_in_a_named_column(tmp_path, field):
    path = saved(tmp_path / "a.csv", "Fragen\n\nid;Frage;answer\n1;Wann?;Jetzt\n2;;\n")
    with pytest.raises(UserError, match=r"'Frage'.*--prompt-field"):
        next(read_prompts(options(path)))
    found = read_prompts(options(path, jsonl(tmp_path / "b.jsonl", [{"prompt": "Q"}]), **{field: "Frage"}))
    assert [(record.prompt, record.text) for record in found] == [("Wann?", "Jetzt"), ("Q", "")]


def test_empty_rows_are_no_prompts_and_a_huge_one_is_refused(tmp_path, monkeypatch):
    empty = [{}, {"prompt": None}, {"prompt": " ", "answer": "A"}, {"system": "S", "question": ""}, " "]
    empty += [{"messages": []}, {"messages": turns(system="S", user=" ")}, {"instruction": "", "id": 3}]
    path = jsonl(tmp_path / "a.jsonl", [*empty, {"prompt": "Q"}])
    assert [record.prompt for record in read_prompts(options(path))] == ["Q"]
    monkeypatch.setattr(fields, "MAX_EXAMPLE", 10)
    for path in (saved(tmp_path / "a.txt", "x" * 11), jsonl(tmp_path / "b.jsonl", ["x" * 11])):
        with pytest.raises(UserError, match=r"line 1: .*limit of 10 characters"):
            next(read_prompts(options(path)))


@pytest.mark.parametrize("name", ["test-00000.jsonl", "c4_Validation.json", "dev/a.jsonl", "holdout.jsonl"])
def test_held_out_files_are_read_only_if_they_are_named(tmp_path, caplog, name):
    learned, held_out = jsonl(tmp_path / "latest.jsonl", ["learn"]), jsonl(tmp_path / name, ["test"])
    assert texts(tmp_path) == texts(tmp_path / "**/*.json*") == ["learn"] and name in caplog.text
    assert texts(learned, held_out) == ["learn", "test"]
    assert check_sources(options(tmp_path, validation_data=str(held_out)))
    with pytest.raises(UserError, match=r"gives .*latest.jsonl, which --data reads too"):
        check_sources(options(tmp_path, validation_data=str(tmp_path)))
    learned.unlink()
    assert texts(tmp_path) == ["test"]


@pytest.mark.parametrize("pattern", ["~/data/*.jsonl", "data/*.jsonl", "~/data"])
def test_the_folders_above_the_data_do_not_make_it_look_held_out(tmp_path, monkeypatch, pattern):
    home = tmp_path / "[old]" / "dev"
    jsonl(home / "data/train.jsonl", ["learn"])
    jsonl(home / "data/test.jsonl", ["test"])
    monkeypatch.setenv("HOME", str(home if pattern == "~/data" else shutil.copytree(home, tmp_path / "dev")))
    monkeypatch.chdir(home)
    whole = pattern if pattern.startswith("~") else f"{glob.escape(str(home))}/{pattern}"
    assert texts(pattern) == texts(whole) == ["learn"]


def test_copies_in_a_folder_are_read_only_if_they_are_named(tmp_path):
    files = saved(tmp_path / "a.jsonl", LINES), saved(tmp_path / "a.jsonl.gz", gzip.compress(LINES.encode()))
    with pytest.raises(UserError, match=r"may be copies: .*a.jsonl.gz"):
        texts(tmp_path)
    assert texts(*files) == TEXTS * 2


def test_escapes_in_a_name_stay_text(tmp_path, caplog):
    saved(tmp_path / "a\x1b[2J.jsonl", "{broken\n")
    saved(tmp_path / "b\x1b]0;TITLE\x07.exe", "")
    with pytest.raises(UserError, match=r"a\\x1b\[2J") as refusal:
        texts(tmp_path)
    assert "\x1b" not in str(refusal.value) + "".join(caplog.messages) and "TITLE" in caplog.text


@pytest.mark.parametrize(("name", "start"), [("a.txt", "Text, as we know it."), ("a.md", '{"name": "Ada"}')])
def test_prose_that_starts_like_a_header_or_a_record_stays_prose(tmp_path, name, start):
    prose = f"{start}\nSo, too, is ink.\n"
    assert texts(saved(tmp_path / name, prose)) == [prose]


def test_parquet_and_arrow(tmp_path):
    rows = pyarrow.Table.from_pylist(RECORDS)
    pyarrow.parquet.write_table(rows, tmp_path / "a.parquet", row_group_size=2)
    for name, writer in (("b.arrow", pyarrow.ipc.new_stream), ("c.arrow", pyarrow.ipc.new_file)):
        with writer(tmp_path / name, rows.schema) as file:
            file.write_table(rows)
    assert texts(tmp_path) == TEXTS * 3


@given(st.lists(st.text(st.characters(codec="utf-8", min_codepoint=9, max_codepoint=0x2FF)), max_size=6))
def test_any_text_survives_json_cut_into_small_blocks(tmp_path_factory, values):
    values = ["first", *(value for value in values if value.strip())]
    path = saved(
        tmp_path_factory.mktemp("any") / "a.json", json.dumps([{"text": v} for v in values], indent=1)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "_BLOCK", 3)
        assert texts(path) == values


def test_one_huge_line(tmp_path):
    line = "many words in a row " * 30_000
    assert texts(saved(tmp_path / "a.txt", line)) == [line]
    assert texts(jsonl(tmp_path / "a.jsonl", [line])) == [line]
    assert texts(saved(tmp_path / "a.csv", f"text\n{line}\n")) == [line]
    assert max(map(len, plain_text.pieces("無" * 250_000))) == plain_text.PIECE


@pytest.mark.parametrize("shape", ['{"text": "%s"}', '[{"text": "%s"}]'])
def test_a_record_beyond_the_limit_is_refused(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(streams, "MAX_RECORD", 100)
    monkeypatch.setattr(json_records, "_BLOCK", 10)
    with pytest.raises(UserError, match="limit of 100 characters"):
        texts(saved(tmp_path / "a.json", shape % ("x" * 1000)))


def test_a_folder_is_read_in_order_without_its_stray_files(tmp_path, caplog):
    for name in ("part10.jsonl", "part2.jsonl", "sub/z.jsonl", ".hidden/a.jsonl", "run/report.json"):
        jsonl(tmp_path / name, [name])
    for name in (
        "README.md",
        ".DS_Store",
        "._part2.jsonl",
        "Thumbs.db",
        "dataset_info.json",
        "run/config.yaml",
    ):
        saved(tmp_path / name, b"\x00\x01stray")
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert texts(tmp_path) == ["part2.jsonl", "part10.jsonl", "sub/z.jsonl"]
    assert "README.md" in caplog.text and "/run/." in caplog.text
    assert texts(tmp_path / "*") == texts(tmp_path / "part*.jsonl") == ["part2.jsonl", "part10.jsonl"]
    assert texts(tmp_path / "part10.jsonl", tmp_path / "part*") == ["part10.jsonl", "part2.jsonl"]


def test_fields_can_be_named(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"url": "u", "text": "a", "content": "b"}])
    with pytest.raises(UserError, match=r"a.jsonl.*'text' or 'content'.*'url'.*--text-field"):
        texts(path, skip_bad=True)
    assert texts(path, text_field="Content") == ["b"]
    (document,) = read_documents(options(path, text_field="text", prompt_field="url"))
    assert (document.prompt, document.text) == ("u", "a")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"url": "x"}', "no field for the text among 'url'"),
        (b'{"text": 5}', "not text"),
        (b'{"text": "half \\ud83d"}', "no character"),
        (b'{"text": "caf\xc3\xa9 \xff"}', "--encoding"),
        (b"12", "expected an object"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"role": "user", "content": "x"}', "on its own"),
        (b'{"messages": [{"role": "user", "content": "x"}]}', "assistant never speaks"),
        (b'{"prompt": "x", "completion": ""}', "is empty"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_broken_record_is_named_or_skipped(tmp_path, caplog, line, cause):
    path = saved(tmp_path / "a.jsonl", b'{"text": "one"}\n\n' + line + b'\n{"text": "two"}\n')
    with pytest.raises(UserError, match=f"a.jsonl, line 3: .*{cause}.*--skip-bad"):
        texts(path)
    assert texts(path, skip_bad=True) == ["one", "two"]
    assert "skipped: 1" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "holds no text"),
        ("a.txt", " \n\n", "holds no text"),
        ("a.json", "[]", "holds no text"),
        ("a.jsonl.txt", LINES, "End its name in .jsonl"),
        ("no ending", LINES, "End its name in .jsonl"),
        ("a.txt", table("\t"), "End its name in .jsonl or .csv"),
        ("a.csv", "id,text\n", "holds no text"),
        ("a.csv", "id,story,kind\n1,Once,text\n2,Twice,text\n", "line 1: .*'id', 'story', 'kind'"),
        ("a.csv", "text,Text\na,b\n", "--text-field"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,one, two\n', "line 4: 3 cells in 2 columns"),
        ("a.csv", 'id,text\n1,ok\n2,"never closed\n', "line 3: a quotation mark"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}\n', "line 4: the JSON array is never closed"),
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}]', "line 3: not valid JSON"),
        ("a.txt", "fine\n Привет".encode("cp1251"), "line 2: .*--encoding"),
        ("a.txt", bytes(range(256)) * 4, "not text"),
        ("a.tar.gz", gzip.compress(tarfile.TarInfo("a").tobuf() + LINES.encode() * 999), "an archive"),
        ("a.pkl", pickle.dumps(["many words " * 999]), "not text"),
        (
            "a.parquet",
            "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
            "Git LFS pointer",
        ),
        ("a.xlsx", b"PK\x03\x04 and so on", "save it as CSV"),
        ("a.parquet", b"PAR1\x15 cut short", "truncated or damaged"),
        ("a.jsonl.gz", b"\x1f\x8b\x08", "truncated or damaged"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        texts(saved(tmp_path / name, content))


def test_another_encoding_can_be_named(tmp_path):
    assert texts(saved(tmp_path / "a.txt", "Привет".encode("cp1251")), encoding="cp1251") == ["Привет"]
    with pytest.raises(UserError, match="not known"):
        options(encoding="base64")


@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_a_truncated_shard_is_named_by_line_and_what_precedes_is_kept(tmp_path, codec):
    lines = [f"document {index} {index**5}" for index in range(20_000)]
    whole = pyarrow.compress(jsonl(tmp_path / "whole", lines).read_bytes(), codec, asbytes=True)
    path = saved(tmp_path / "a.jsonl.gz", whole[: len(whole) // 2])
    kept = texts(path, skip_bad=True)
    assert len(kept) > 5000 and kept == lines[: len(kept)]
    with pytest.raises(UserError, match=f"a.jsonl.gz, line {len(kept) + 1}: the file is truncated"):
        texts(path)


def test_skipping_gives_up_on_a_file_with_nothing_to_read(tmp_path):
    for count, message in ((3, "No record"), (2000, "None of its first 1,000")):
        with pytest.raises(UserError, match=message):
            check_sources(options(jsonl(tmp_path / "a.jsonl", [{"story": "x"}] * count), skip_bad=True))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.txt"], "does not exist"),
        (["nowhere/train.jsonl"], "does not exist"),
        (["empty/c4"], "does not exist"),
        (["empty"], "holds no text, JSON"),
        (["*.csv"], "matches no"),
        (["pipe"], "pipe"),
        ([""], "empty name"),
        (["0.5", "empty", "0.5"], "no blend"),
        (["-1 empty 2 empty"], "no blend"),
    ],
)
def test_data_that_is_not_there_is_refused(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    os.mkdir("empty")
    os.mkfifo("pipe")
    with pytest.raises(UserError, match=message):
        check_sources(options(*words))


def test_reading_needs_neither_torch_nor_ray(text_file):
    program = (
        "import sys, maskllm.data.prepare; from maskllm import config, data\n"
        "assert list(data.read_documents(config.Config(data=sys.argv[1])))\n"
        "assert not {'torch', 'transformers', 'ray', 'datasets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, text_file], check=True)


def test_real_c4(shared):
    path = shared / "data" / "c4-validation.jsonl.gz"
    with gzip.open(path, "rt", encoding="utf-8") as file:
        assert texts(path) == [json.loads(line)["text"] for line in file]


def test_a_question_keeps_its_choices_and_a_logged_prompt_never_gains_its_reply(tmp_path):
    records = [{name: "When?", "choices": ["noon", "dusk"]} for name in ("question", "prompt")]
    found = read_prompts(options(jsonl(tmp_path / "a.jsonl", records)))
    assert [record.prompt for record in found] == ["noon\n\ndusk\n\nWhen?", "When?"]
