"""Encodes a row as `expcore predict` does. A model card includes this file."""

import math
from collections.abc import Mapping
from typing import Any

from expcore.data.tables.spelling import canonical, category_finder, key, meaning


def encode_row(row: Mapping[Any, Any], about: Mapping[str, Any]) -> list[float]:
    """`row` maps each column's name to its value, as pandas' `to_dict("records")` does."""
    values = {key(str(name)): value for name, value in row.items()}
    reading = about["reading"]
    names, markers = list(map(key, reading["names"])), reading["missing"]
    if reading["header"] is False or (reading["header"] is not True and values.keys().isdisjoint(names)):
        unlabelled = [name for name in names if name != key(about["label"])]
        values = dict(zip(names if len(row) == len(names) else unlabelled, row.values(), strict=True))
    missing = {"", *(meaning(word) for word in markers if word[-1:].isdigit()), *map(str.lower, markers)}
    inputs = []
    for column in about["columns"]:
        value = values[key(column["name"])]
        text = str(value).strip()
        is_null = not isinstance(value, str) and text in ("None", "nan", "<NA>", "NaT")
        is_missing = is_null or text.lower() in missing or (text[-1].isdigit() and meaning(text) in missing)
        if "categories" in column:
            index = -1 if is_missing else category_finder(column["categories"])(canonical(text))
            inputs += [float(place == index) for place in range(len(column["categories"]))]
            continue
        if not is_missing and isinstance(value, str) and "," in (reading["decimal"], reading.get("mark")):
            raise ValueError(
                f"{column['name']} is the text {value!r}, whose mark is in doubt. Give a number."
            )
        number = column["fill"] if is_missing else float({"true": "1", "false": "0"}.get(text.lower(), text))
        if not math.isfinite(number):
            raise ValueError(f"{column['name']} is {value!r}. Give a finite number, or None.")
        limit = column.get("limit", math.inf)
        inputs.append(max(-limit, min(limit, (number - column["center"]) * column["factor"])))
    return inputs
