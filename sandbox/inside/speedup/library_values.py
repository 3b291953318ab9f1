"""Converts the arrays and tables of NumPy, SciPy and pandas to their contents, and back.

Their internal layout may differ between equal values, so a snapshot holds only the contents. `restore_value` gets
untrusted contents, and passes them only to constructors of the library's own classes.
"""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

PLAIN_DTYPE_KINDS = "biufcSUmM"


def describe_value(value: Any) -> tuple[str, Any] | None:
    """Return the kind of `value` and its contents, or None if it is not one of these libraries' values."""
    numpy, pandas, sparse = map(sys.modules.get, ("numpy", "pandas", "scipy.sparse"))
    if numpy and isinstance(value, numpy.ndarray | numpy.void):
        if hasattr(value, "mask"):
            return "masked array", {"mask": numpy.ma.getmaskarray(value), "data": value.filled()}
        if value.dtype.kind in PLAIN_DTYPE_KINDS:
            return "array", numpy.asarray(value)
        return f"{value.ndim}-d object array" if value.dtype.kind == "O" else "records", value.tolist()
    if pandas and isinstance(value, pandas.DataFrame):
        columns = [value.iloc[:, index].array for index in range(value.shape[1])]
        return "data frame", {"columns": value.columns, "index": value.index, "data": columns}
    if pandas and isinstance(value, pandas.Series):
        return "series", {"name": value.name, "index": value.index, "data": value.array}
    if pandas and isinstance(value, pandas.Index | pandas.api.extensions.ExtensionArray):
        contents = {"names": [*getattr(value, "names", ())], "dtype": str(value.dtype)}
        return "index" if contents["names"] else "column", {**contents, "data": value.to_numpy()}
    if sparse and sparse.issparse(value):
        entries = value.tocoo(copy=True)
        entries.sum_duplicates()
        entries.eliminate_zeros()
        axes = getattr(entries, "coords", None) or (entries.row, entries.col)  # SciPy 1.13 added `coords`
        return "sparse matrix" if isinstance(value, sparse.spmatrix) else "sparse array", {
            "format": value.format,
            "shape": [*map(int, value.shape)],
            "coordinates": [axis.astype("int64") for axis in axes],
            "data": entries.data,
        }
    return None


def restore_value(kind: str, contents: Any) -> Any:
    """Reverse `describe_value`. An instance of a subclass becomes one of the library's own class."""
    match kind.split(), contents:
        case ["masked", "array"], {"mask": mask, "data": data}:
            return import_module("numpy").ma.array(data, mask=mask)
        case [dimensions, "object", "array"], _:
            return _build_object_array(contents, int(dimensions.removesuffix("-d")))
        case ["sparse", "matrix" | "array" as suffix], {"shape": shape, "coordinates": axes, "data": data}:
            coo_class = getattr(import_module("scipy.sparse"), f"coo_{suffix}")
            return coo_class((data, tuple(axes)), shape=tuple(shape)).asformat(contents["format"])
        case ["data", "frame"], {"columns": columns, "index": index, "data": data}:
            return import_module("pandas").DataFrame(dict(enumerate(data)), index).set_axis(columns, axis=1)
        case ["series"], {"name": name, "index": index, "data": data}:
            return import_module("pandas").Series(data, index, name=name)
        case ["index"], {"names": [name], "dtype": dtype, "data": data}:
            return import_module("pandas").Index(_build_column(data, dtype), name=name, tupleize_cols=False)
        case ["index"], {"names": names, "data": data}:
            return import_module("pandas").MultiIndex.from_tuples(data, names=names)
        case ["column"], {"dtype": dtype, "data": data}:
            return _build_column(data, dtype)
    return contents


def _build_column(data: Any, dtype: str) -> Any:
    try:
        return import_module("pandas").array(data, dtype)
    except (TypeError, ValueError):  # items such as periods have become plain data, which `dtype` refuses
        return data


def _build_object_array(nested_items: Any, dimension_count: int) -> Any:
    """`numpy.array` would treat items that are sequences of equal length as further dimensions."""
    items, shape = [nested_items], []
    for _ in range(min(dimension_count, 64)):
        shape.append(len(items[0]) if items else 0)
        items = [item for row in items for item in row]
    return import_module("numpy").fromiter(items, object, len(items)).reshape(shape)
