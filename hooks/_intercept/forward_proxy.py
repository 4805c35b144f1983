"""Builds a function that looks like the user's `forward`, and passes each call on to us.

Scripts read `forward.__code__.co_varnames`, `__defaults__` or its source to decide how to call a
model, and `functools.wraps` would show them ours. It must be a real function, as `torch.compile`
refuses anything else. So its code is generated, with the user's signature.
"""

import functools
import inspect
from types import CellType, CodeType, FunctionType
from typing import Any

from .._base.private import eager_shell
from .patches import Function

# The body is one line, so that a traceback points at the user's `def`. The assignment is never
# reached: it only declares as many variables as the user's function has.
_TEMPLATE = """
def make(_original_, _handler_, _id_):
    def forward({parameters}): return (_original_ if _handler_ is None or _handler_.is_compiling() else _handler_.routes.get(_id_(v0), _handler_.call) or _original_)({arguments}); {variables} = None
    return forward
"""  # noqa: E501


def proxy_of(original: Any, handler: object) -> Function:
    """Builds a function with the signature of `original`, which calls `handler.call`.

    `handler.routes` may name another function for some instances. Under `torch.compile`, or if
    `handler` has been unpickled as None, the proxy calls `original`.
    """
    theirs: CodeType = original.__code__
    code = _generate(
        theirs.co_posonlyargcount,
        theirs.co_argcount,
        theirs.co_varnames[theirs.co_argcount : theirs.co_argcount + theirs.co_kwonlyargcount],
        bool(theirs.co_flags & inspect.CO_VARARGS),
        bool(theirs.co_flags & inspect.CO_VARKEYWORDS),
        theirs.co_nlocals,
    ).replace(
        co_varnames=theirs.co_varnames,
        co_name=theirs.co_name,
        co_qualname=theirs.co_qualname,
        co_filename=theirs.co_filename,
        co_firstlineno=theirs.co_firstlineno,
    )
    values = {"_original_": original, "_handler_": handler, "_id_": id}
    cells = tuple(CellType(values[name]) for name in code.co_freevars)
    proxy = FunctionType(code, original.__globals__, None, original.__defaults__, cells)
    proxy.__kwdefaults__ = original.__kwdefaults__
    functools.update_wrapper(proxy, original, updated=())
    proxy.__dict__ = original.__dict__
    return eager_shell(proxy)


@functools.cache
def _generate(
    positional_only: int,
    positional: int,
    keyword_only: tuple[str, ...],
    has_args: bool,
    has_kwargs: bool,
    variable_count: int,
) -> CodeType:
    """The proxy's code for one shape of signature. Its variables are called v0, v1 and so on."""
    variables = [f"v{k}" for k in range(variable_count)]
    unused = iter(variables)  # in the order of `co_varnames`
    by_position = [next(unused) for _ in range(positional)]
    by_keyword = {name: next(unused) for name in keyword_only}
    args = [f"*{next(unused)}"] if has_args else []
    kwargs = [f"**{next(unused)}"] if has_kwargs else []

    parameters = [*by_position, *(args or ["*"] * bool(by_keyword)), *by_keyword.values(), *kwargs]
    if positional_only:
        parameters.insert(positional_only, "/")
    keywords = [f"{name}={variable}" for name, variable in by_keyword.items()]
    source = _TEMPLATE.format(
        parameters=", ".join(parameters),
        arguments=", ".join([*by_position, *args, *keywords, *kwargs]),
        variables=" = ".join(variables),
    )
    scope: dict[str, Any] = {}
    exec(source, scope)
    code: CodeType = scope["make"](None, None, None).__code__
    return code
