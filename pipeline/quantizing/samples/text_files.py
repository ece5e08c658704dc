"""The texts in a file: one on each line, or one in each record of JSON, CSV or TSV."""

import codecs
import csv
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from frontends.graph.naming import listed
from pipeline.errors import InputError
from pipeline.runtime.processing.text import Text

SUFFIXES = (".txt", ".text", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
# The fields that hold a record's text, as data sets name them. Pairs come first.
_FIELDS = (
    ("text", "text_pair"), ("sentence1", "sentence2"), ("question", "context"),
    ("premise", "hypothesis"), ("query", "passage"), ("text",), ("sentence",), ("content",),
    ("prompt",), ("query",), ("question",),
)  # fmt: skip
# A blank line, a comment, or Excel's note of the delimiter.
_BEFORE_THE_HEADING = re.compile(r"\s*$|# |sep=.\s*$")


def read_texts(path: Path) -> Iterator[Text]:
    """Blank ones are left out."""
    try:
        with path.open("rb") as start:
            is_wide = start.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if is_wide else "utf-8-sig") as file:
            texts = (_text_of(record, path) for record in _records(file, path.suffix.lower()))
            yield from filter(None, texts)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.\nCheck the path.") from error
    except UnicodeError as error:
        raise InputError(
            f"{path} is not text in UTF-8.\nSave it again with that encoding."
        ) from error
    except (json.JSONDecodeError, csv.Error) as error:
        raise InputError(
            f"cannot read {path}: {error}.\nMend it, or give a .txt file with a text on each line."
        ) from error


def _records(file: TextIO, suffix: str) -> Iterator[Any]:
    if suffix == ".json":
        content = json.load(file)
        yield from content if isinstance(content, list) else [content]
    elif suffix in (".jsonl", ".ndjson"):
        yield from (json.loads(line) for line in file if line.strip())
    elif suffix in (".csv", ".tsv"):
        heading = next((line for line in file if not _BEFORE_THE_HEADING.match(line)), "")
        delimiter = "\t" if suffix == ".tsv" else max(",;\t", key=heading.count)
        quoting: Any = csv.QUOTE_NONE if suffix == ".tsv" else csv.QUOTE_MINIMAL
        lines = itertools.chain([heading], file)
        rows = csv.DictReader(lines, delimiter=delimiter, restval="", quoting=quoting)
        for row in rows:
            if len(names := rows.fieldnames or ()) == 1:  # Nobody quotes the commas of one column.
                row[names[0]] = delimiter.join([row[names[0]], *row.pop(None, ())])
            yield row
    else:
        yield from file


def _text_of(record: Any, path: Path) -> Text:
    if isinstance(record, str):
        return record.strip()
    fields = record if isinstance(record, Mapping) else {}
    values = {str(name).strip().lower(): x for name, x in fields.items()}
    texts = {name: x or "" for name, x in values.items() if isinstance(x, str | None)}
    strings = [name for name, x in values.items() if isinstance(x, str)]
    only = tuple(strings or texts) if len(strings or texts) == 1 else ()
    if not (names := next((each for each in _FIELDS if texts.keys() >= {*each}), only)):
        raise InputError(
            f"it is unclear which field of {path} is the text. It has {listed(map(str, fields))}.\n"
            'Name that field "text", or give a .txt file with a text on each line.'
        )
    first, *second = (texts[name].strip() for name in names)
    return (first, second[0]) if first and any(second) else first
