"""Takes any object apart into the values that make up its content.

The general answer is the state that the object would give to pickle. `_CONTENT` lists the types whose pickled
state will not do: it holds caches, depends on memory layout, or does not exist. Nothing here imports them.
"""

import copyreg
import dis
import functools
import hashlib
import io
import json
import os
import types
from collections.abc import Callable, Iterable
from typing import Any

from executor.declare.sources import Source
from executor.identity.snapshot import in_project

type Parts = dict[str, Any]

# A handle leads to something outside the program, and holds nothing that a result is computed from. Each
# package lists its handles' base classes, or "*" if it has no other kind.
_HANDLES = {
    **dict.fromkeys(("logging", "loguru", "structlog", "tqdm", "tempfile", "filelock"), "*"),
    **dict.fromkeys(("_thread", "threading", "multiprocessing", "asyncio", "_asyncio", "queue"), "*"),
    **dict.fromkeys(("_queue", "_contextvars", "weakref", "selectors", "_socket", "_ssl"), "*"),
    **dict.fromkeys(("httpcore", "grpc"), "*"),
    **dict.fromkeys(("httpx", "openai", "anthropic", "botocore"), "BaseClient"),
    "builtins": "member_descriptor getset_descriptor",
    "collections": "_tuplegetter",
    "concurrent": "Executor",
    "subprocess": "Popen",
    "sqlite3": "Connection Cursor",
    "redis": "Redis",
    "pymongo": "MongoClient",
    "typing": "ParamSpec TypeAliasType TypeVar",
    "os": "_Environ",
    "http": "HTTPConnection",
    "urllib3": "RequestMethods",
    "requests": "Session",
    "aiohttp": "ClientSession",
    "boto3": "Session ServiceResource",
    "google": "Client",
    "huggingface_hub": "HfApi",
    "fsspec": "AbstractFileSystem",
    "sqlalchemy": "Engine Connection",
    "wandb": "Api Run",
    "rich": "Console Progress Live Status",
    "pydantic": "_SecretBase",
}


class Unreadable(Exception):
    """The object does not reveal its state."""


def is_handle(value: Any) -> bool:
    """Whether `value` has no content: a logger, lock, console, pool, client, output file or sentinel."""
    if isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO):
        return not _is_open_for_reading(value)
    return type(value) is object or _is_handle_class(value.__class__)


def is_model(value: Any) -> bool:
    """Whether `value` is a record of pydantic or attrs, which is explained field by field."""
    return hasattr(type(value), "__attrs_attrs__") or ("pydantic", "BaseModel") in _lineage(value.__class__)


def parts_of(value: Any) -> Parts:
    """Return the values that determine how `value` behaves, without its lazily filled caches."""
    if isinstance(value, io.IOBase) and _is_open_for_reading(value):
        return {"content": Source(value.name).pin()}  # type: ignore[attr-defined]
    for base in _lineage(value.__class__):
        if base in _CONTENT:
            return _CONTENT[base](value)
    return _pickled_state(value)


def attributes_of(value: Any) -> Parts:
    """Return an object's attributes and slots, less cached properties and what `__getstate__` drops."""
    attributes = _as_attributes(object.__getstate__(value)) or {}
    try:
        kept = _as_attributes(value.__getstate__())
    except Exception:  # It refuses to be pickled.
        kept = None
    if kept is not None and kept.keys() <= attributes.keys():
        attributes = kept | {name: item for name, item in attributes.items() if is_handle(item)}
    return without_caches(value, attributes)


def array_parts(array: Any) -> list[Any]:
    """The dtype, shape and digest of a NumPy array that holds no Python objects."""
    return [str(array.dtype), list(array.shape), hashlib.sha256(array.tobytes()).hexdigest()]


@functools.cache
def _lineage(cls: Any) -> list[tuple[str, str]]:
    """The top-level package and the name of each of a class's bases. These outlive a library's refactors."""
    return [(str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__]


@functools.cache
def _is_handle_class(cls: Any) -> bool:
    listed = ((name, _HANDLES.get(package, "").split()) for package, name in _lineage(cls))
    return any(name in names or names == ["*"] for name, names in listed)


def _is_open_for_reading(file: Any) -> bool:
    name = getattr(file, "name", None)
    return isinstance(name, str) and os.path.isfile(name) and not file.closed and not file.writable()


def _pickled_state(value: Any) -> Parts:
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception as error:
        if (attributes := _python_attributes(value)) is None:
            raise Unreadable from error
        return attributes
    if isinstance(reduced, str):  # A singleton.
        return {"(name)": reduced}
    build, arguments, state, items, pairs = [*reduced, None, None, None][:5]
    is_constructor = build is type(value) or getattr(build, "__module__", None) == "copyreg"
    parts = {
        "(built by)": [] if is_constructor else [build],
        "(arguments)": [argument for argument in arguments or () if argument is not type(value)],
        "(items)": [*(items or ()), *(pairs or ())],
    }
    attributes = _as_attributes(state)
    attributes = {"(state)": state} if attributes is None else without_caches(value, attributes)
    return {name: part for name, part in parts.items() if part} | attributes


def _python_attributes(value: Any) -> Parts | None:
    """The attributes of an object that refuses to be pickled, if it has no native state besides."""
    natives = (vars(base).get("__new__") for base in type(value).__mro__[:-1])
    is_native = any(isinstance(new, types.BuiltinFunctionType) for new in natives)
    return None if is_native or not hasattr(value, "__dict__") else attributes_of(value)


def _as_attributes(state: Any) -> Parts | None:
    """Read a pickle state as attributes, if it has the usual form: a dict, or a dict and the slots."""
    match state:
        case None:
            return {}
        case (dict() | None as attributes, dict() as slots) if all(isinstance(name, str) for name in slots):
            return (attributes or {}) | slots
        case dict() if all(isinstance(name, str) for name in state):
            return state
    return None


def without_caches(value: Any, attributes: Parts) -> Parts:
    """Leave out what a `cached_property` stored, unless the project may have read it from outside."""

    def is_cache(name: str) -> bool:
        descriptor = getattr(type(value), name, None)
        if type(descriptor).__name__ != "cached_property":  # Many libraries have one of their own.
            return False
        code = getattr(getattr(descriptor, "func", None), "__code__", None)
        if not (code and in_project(code.co_filename)):
            return True
        return not any(each.opname.startswith(("CALL", "LOAD_GLOBAL")) for each in dis.get_instructions(code))

    return {name: item for name, item in attributes.items() if not is_cache(name)}


def _only(*names: str) -> Callable[[Any], Parts]:
    return lambda value: {name: getattr(value, name, None) for name in names}


def _all_but(*names: str) -> Callable[[Any], Parts]:
    return lambda value: {name: item for name, item in attributes_of(value).items() if name not in names}


def _pydantic_model(model: Any) -> Parts:
    fields = without_caches(model, vars(model)) | (model.model_extra or {})
    # `model_dump(exclude_unset=True)` tells a default from the same value given.
    return fields | (model.__pydantic_private__ or {}) | {"model_fields_set": model.model_fields_set}


def _numpy_array(array: Any) -> Parts:
    if array.dtype.hasobject:
        return {"shape": list(array.shape), "items": array.tolist()}
    return {"array": array_parts(array), "mask": getattr(array, "mask", None)}


def _torch_tensor(tensor: Any) -> Parts:
    import torch

    data = tensor.detach().cpu().to_dense().resolve_conj().contiguous().reshape(-1).view(torch.uint8)
    return {"bytes": data.numpy(), **_only("dtype", "requires_grad")(tensor), "shape": list(tensor.shape)}


def _pandas_column(column: Any) -> Parts:
    categories = _only("categories", "ordered")(column.dtype)
    return {"name": column.name, "dtype": str(column.dtype), "values": column.to_numpy(), **categories}


def _pandas_frame(frame: Any) -> Parts:
    columns = [_pandas_column(column) for _, column in frame.items()]
    return {"data": columns, **_only("index", "columns", "attrs")(frame)}


def _arrow_table(schema: Any, batches: Iterable[Any]) -> Parts:
    """Digest a table row by row, so that neither its chunks nor its size in memory matter."""
    rows = hashlib.sha256()
    for batch in batches:
        rows.update("".join(map(ascii, batch.to_pylist())).encode())
    return {"schema": str(schema), "rows": rows.hexdigest()}


def _dataset(dataset: Any) -> Parts:
    batches = dataset.with_format("arrow").iter(1000)
    return _arrow_table(dataset.features, batches) | {"format": dataset.format}


def _jinja_template(template: Any) -> Parts:
    """Jinja keeps no source, only the Python that it was compiled to."""

    def instructions(code: types.CodeType) -> list[Any]:
        constants = [instructions(c) if isinstance(c, types.CodeType) else c for c in code.co_consts]
        return [code.co_code, code.co_names, constants]

    functions = {"": template.root_render_func} | template.blocks
    compiled = {name: instructions(function.__code__) for name, function in functions.items()}
    return {"code": compiled, "globals": dict(template.globals), "environment": template.environment}


def _tokenizer(tokenizer: Any) -> Parts:
    """transformers sets its backend's padding and truncation anew at every call."""
    if not (backend := getattr(tokenizer, "backend_tokenizer", None)):
        return _all_but("cache", "deprecation_warnings")(tokenizer)
    rules = json.dumps(json.loads(backend.to_str()) | {"padding": None, "truncation": None})
    settings = "chat_template", "special_tokens_map", "model_max_length", "padding_side", "truncation_side"
    others = "name_or_path", "model_input_names", "clean_up_tokenization_spaces", "split_special_tokens"
    return {"backend": rules.encode(), **_only(*settings, *others)(tokenizer)}


_CONTENT: dict[tuple[str, str], Callable[[Any], Parts]] = {
    ("builtins", "property"): _only("fget", "fset", "fdel"),
    ("builtins", "staticmethod"): _only("__func__"),
    ("builtins", "classmethod"): _only("__func__"),
    ("builtins", "memoryview"): lambda view: {"items": view.tolist()},
    ("builtins", "dict_keys"): lambda view: {"items": list(view)},
    ("builtins", "dict_values"): lambda view: {"items": list(view)},
    ("builtins", "dict_items"): lambda view: {"items": list(view)},
    ("builtins", "set"): lambda items: {"(items)": set(items), **attributes_of(items)},
    ("builtins", "frozenset"): lambda items: {"(items)": set(items), **attributes_of(items)},
    ("json", "JSONDecoder"): _all_but("scan_once", "memo"),
    ("_hashlib", "HASH"): lambda hasher: {"digest": hasher.hexdigest()},
    ("_struct", "Struct"): _only("format"),
    ("pydantic", "BaseModel"): _pydantic_model,
    ("numpy", "ndarray"): _numpy_array,
    ("torch", "Tensor"): _torch_tensor,
    ("jaxlib", "ArrayImpl"): lambda array: {"array": array.__array__(), "weak": array.weak_type},
    ("jax", "PRNGKeyArray"): lambda key: {"dtype": str(key.dtype), "data": key._base_array},
    ("jaxlib", "PjitFunction"): _only("__wrapped__"),
    ("jaxlib", "Device"): _only("platform", "id"),
    ("pandas", "DataFrame"): _pandas_frame,
    ("pandas", "Series"): lambda series: _pandas_column(series) | {"index": series.index},
    ("pandas", "Index"): lambda index: _pandas_column(index) | {"names": list(index.names)},
    ("pyarrow", "Table"): lambda table: _arrow_table(table.schema, table.to_batches(1000)),
    ("polars", "DataFrame"): lambda frame: {"schema": str(frame.schema), "rows": frame.rows()},
    ("datasets", "Dataset"): _dataset,
    ("jinja2", "Template"): _jinja_template,
    ("jinja2", "Environment"): _all_but("cache", "bytecode_cache"),
    ("transformers", "PreTrainedTokenizerBase"): _tokenizer,
}
