"""The same pairs give the same tokens in every container, and a broken file is named with its line."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import fsspec
import pandas as pd
import pyarrow
import pytest

from executor import Source, UsageError
from posttrain.data import fields, formats, json_reader
from posttrain.data.files import data_files
from posttrain.data.readers import read_rows
from posttrain.data.rows import BadRow

ROWS = [
    {"prompt": 'Say "red, cat";\n\tblue', "chosen": "NA", "rejected": "月\u2028亮"},
    {"prompt": "007", "chosen": "null", "rejected": "1.50"},
    {"prompt": "[1]", "chosen": '{"value": 3}', "rejected": " =A1 "},
]
CHATS = [
    {
        side: [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]
        for side in ("chosen", "rejected")
    }
    for row in ROWS
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=ROWS, header=None, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(
        [header or rows[0], *map(dict.values, rows)]
    )
    return text.getvalue()


def zipped(**members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return data.getvalue()


def pairs_in(urls):
    return [
        pair
        for row in read_rows(urls, fields.COLUMNS)
        for pair in formats.parse_pair(fields.map_columns(row.value, {}))
    ]


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "data [1]").write_bytes(data if isinstance(data, bytes) else data.encode())
        return pairs_in([str(tmp_path / "data [1]")])

    return read


EXPECTED = [
    formats.ChatExample(
        [{"role": "user", "content": r["prompt"]}],
        tuple({"role": "assistant", "content": r[side]} for side in ("chosen", "rejected")),
        {},
    )
    for r in ROWS
]
SAVED = {
    "lines": LINES,
    "lines with a BOM, CRLF and blank rows": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "a bare number": LINES.replace('"1.50"', "1.50"),
    "array": json.dumps(ROWS),
    "indented array": "\ufeff\n" + json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "csv": table(),
    "tsv": table(delimiter="\t"),
    "spreadsheet": "\ufeffsep=;\r\n" + (table(delimiter=";") + ";;\n\n").replace("\n", "\r\n"),
    "title and other letter case": "My pairs,,\n\n" + table(header=["Prompt ", "CHOSEN", " Rejected"]),
    "pandas with its index": pd.DataFrame(ROWS).to_csv(),
    "chats as JSON in cells": table(
        [{side: json.dumps(chat) for side, chat in row.items()} for row in CHATS]
    ),
    "chats as pandas prints them": pd.read_parquet(io.BytesIO(pd.DataFrame(CHATS).to_parquet())).to_csv(),
    "parquet": pd.DataFrame(ROWS).to_parquet(),
    "parquet of chats": pd.DataFrame(CHATS).to_parquet(),
    "gzip": gzip.compress(LINES.encode()),
    "gzip of parquet": gzip.compress(pd.DataFrame(ROWS).to_parquet()),
    "bz2": bz2.compress(table().encode()),
    "xz": lzma.compress(json.dumps(ROWS).encode()),
    "zstd": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
    "zip": zipped(**{"a.csv": table(ROWS[:1]), "b.json": json.dumps(ROWS[1:]), "__MACOSX/._a.csv": "\0"}),
}


@pytest.mark.parametrize("how", SAVED)
def test_every_way_of_saving_gives_the_same_pairs(read, how):
    assert read(SAVED[how]) == EXPECTED


ASKED = [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}]
NESTED = {
    "openai": {"input": {"messages": ASKED}, "preferred_output": "a", "non_preferred_output": "b"},
    "parts": {"prompt": "q", "chosen": [{"type": "text", "text": "} {'"}] * 2, "rejected": "b"},
    "other keys first": {"prompt": [{"name": "x"} | turn for turn in ASKED], "chosen": "a", "rejected": "b"},
    "history": ROWS[0] | {"history": [["one", "two"], ["three", "four"]]},
    "no history": ROWS[0] | {"history": []},
    "answers in JSON": {
        "prompt": "q",
        "chosen": '{"from": "Paris", "value": 3}',
        "rejected": '{"messages": ["hi"], "type": 1}',
    },
}


@pytest.mark.parametrize("shape", NESTED)
def test_a_table_gives_the_pairs_of_the_nested_rows_that_it_was_saved_from(read, shape):
    frame = pd.DataFrame([NESTED[shape]])
    of_arrays = pd.read_parquet(io.BytesIO(frame.to_parquet()))
    assert read(frame.to_csv()) == read(of_arrays.to_csv()) == read(json.dumps(NESTED[shape]))


@pytest.mark.parametrize(
    "turn", [{"role": "critic", "content": "a"}, {"role": "assistant", "tool_calls": [{"id": 1}]}]
)
def test_messages_in_a_cell_that_cannot_be_used_are_not_taken_for_text(read, turn):
    with pytest.raises(BadRow, match="a turn"):
        read(table([ROWS[0] | {"chosen": json.dumps([turn])}]))


def test_prose_that_begins_with_the_name_of_a_column_is_no_table(tmp_path):
    text = "Answer, in one word, this: why?\nAnd, if so, when, and how?\n"
    (tmp_path / "prose").write_text(text)
    assert [row.value for row in read_rows([str(tmp_path / "prose")], fields.COLUMNS, allow_text=True)] == [
        text
    ]


def test_a_glob_passes_over_hidden_folders_as_its_copy_in_a_region_does(tmp_path):
    for name in ("one/a.jsonl", "one/.old/a.jsonl", "two/b.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(LINES)
    visible = [str(tmp_path / name) for name in ("one/a.jsonl", "two/b.jsonl")]
    assert data_files(Source(tmp_path / "*")) == data_files(Source(tmp_path)) == visible


@pytest.mark.parametrize("chunk", [1, 7, 50])
def test_json_is_read_alike_wherever_a_chunk_ends(read, monkeypatch, chunk):
    monkeypatch.setattr(json_reader, "_CHUNK", chunk)
    assert read(json.dumps(ROWS)) == read(SAVED["indented array"]) == read(LINES) == EXPECTED


BROKEN = {
    "line 5: not valid JSON": LINES + '\n{"prompt": \n' + LINES,
    "line 4: not valid JSON": '\n[\n{"chosen": "a", "rejected": "b", "prompt": "c"},\n{"a" 1}]',
    "line 1: text comes before the JSON": "```json\n" + LINES,
    "never ends": json.dumps(ROWS)[:-1],
    "nested too deeply": '{"a":' * 100_000,
    "not UTF-8 text .invalid start": LINES.encode("utf-16"),
    "not UTF-8 text .it holds": table().encode("utf-16-le").replace(b"\x08g( \xaeN", b""),
    "line 6: the row has 4 cells": table() + "a,b, and c,d\n",
    "line 6: the row has 2 cells": table() + "a,b\n",
    "line 6: not a valid row": table() + 'a,"b,c\n',
    "2 columns are called 'chosen'": "prompt,chosen,Chosen\na,b,c\n",
    "line 2: a cell begins as a list": "chosen,rejected\n[{'role': 'user',b\n",
    "cut off .Compressed": gzip.compress(LINES.encode())[:-12],
    "cut off .Truncated": SAVED["zstd"][:-12],
    "cut off .Parquet": SAVED["parquet"][:-12],
    "Save it as CSV": zipped(**{"[Content_Types].xml": ""}),
    "a tar archive": gzip.compress(tarfile.TarInfo("pairs.jsonl").tobuf()),
    "an Arrow file": pyarrow.table({"a": [1]}).schema.serialize().to_pybytes(),
    "git lfs pull": "version https://git-lfs.github.com/spec/v1\n",
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_file_is_refused_with_its_place_and_cause(read, message):
    with pytest.raises(UsageError, match=rf"data \[1\].*{message}"):
        read(BROKEN[message])


def test_a_row_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(json_reader, "MAX_ROW_CHARACTERS", 1000)
    with pytest.raises(UsageError, match="line 1: the row has over 1,000"):
        read(json.dumps({"prompt": "a" * 10**6}))


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_a_folder_or_glob_gives_its_data_files_in_order(place, tmp_path, request):
    root = str(tmp_path) if place == "disk" else request.getfixturevalue("bucket") + "/data"
    files = {
        "part-0.csv": table(ROWS[:1]).encode(),
        "part-1.parquet": pd.DataFrame(ROWS[1:]).to_parquet(),
        "README.md": b"# Pairs",
        "load.py": b"",
        "_SUCCESS": b"",
        ".cache/part-0.metadata": b"1",
    }
    for name, data in files.items():
        with fsspec.open(f"{root}/{name}", "wb", skip_instance_cache=True) as file:
            file.write(data)
    assert pairs_in(data_files(Source(root))) == pairs_in(data_files(Source(f"{root}/part-*"))) == EXPECTED


def test_a_folder_of_notes_and_code_is_all_text(tmp_path):
    for name in ("a.md", "b.py", "c.txt"):
        (tmp_path / name).write_text(f"In {name}, prose.")
    rows = read_rows(data_files(Source(tmp_path)), fields.COLUMNS, allow_text=True)
    assert [row.value for row in rows] == ["In a.md, prose.", "In b.py, prose.", "In c.txt, prose."]
