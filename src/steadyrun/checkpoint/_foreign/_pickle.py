"""Read a pickle as plain data. A name in it stays a name: nothing is imported or called.

torch's weights-only loader stops at the first class that it does not know, and at protocol 4. Here
such an object becomes a `Record`, and the weights beside it can still be read.
"""

import codecs
import pickletools
import struct
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

Builders = Mapping[str, Callable[..., Any]]

# What parsing raises when the bytes are not what their format promises.
MALFORMED = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    MemoryError,
    RuntimeError,
    TypeError,
    ValueError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)


@dataclass(eq=False, repr=False)
class Record:
    """A class, function or object that was not rebuilt, with what the pickle says of it."""

    name: str
    state: Any = None
    entries: dict[Any, Any] = field(default_factory=dict)  # of a dict's subclass


_PLAIN: Builders = {
    "collections.OrderedDict": lambda pairs=(): dict(pairs),
    "builtins.set": lambda items=(): set(items),
    "__builtin__.set": lambda items=(): set(items),
    "torch.Size": tuple,
    "_codecs.encode": lambda text, _: codecs.latin_1_encode(text)[0],  # bytes, in protocol 2
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


def unpickle(
    stream: IO[bytes], builders: Builders, persistent: Callable[[Any], Any] | None = None
) -> Any:
    """The next pickle in `stream`. `builders` holds our stand-ins for the functions that it names.

    A broken pickle raises one of `MALFORMED`.
    """
    builders = {**_PLAIN, **builders}
    stack: list[Any] = []
    outer: list[list[object]] = []  # the stacks that each open MARK set aside
    memo: dict[object, object] = {}

    def call(function: Record, args: Any) -> Any:
        build = builders.get(function.name)
        return build(*args) if build else Record(function.name)

    for op, arg, _ in pickletools.genops(stream):
        marked: list[Any] = []
        if pickletools.markobject in op.stack_before:
            marked, stack = stack, outer.pop()
        match op.name:
            case "PROTO" | "FRAME" | "STOP" | "POP_MARK":
                pass
            case "MARK":
                outer.append(stack)
                stack = []
            case "POP":
                stack.pop()
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                memo[arg] = stack[-1]
            case "MEMOIZE":
                memo[len(memo)] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[arg])
            case "TUPLE":
                stack.append(tuple(marked))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(_take(stack, int(op.name[-1]))))
            case "LIST" | "EMPTY_LIST":
                stack.append(marked)
            case "DICT" | "EMPTY_DICT":
                stack.append(_pairs(marked))
            case "EMPTY_SET" | "FROZENSET":
                stack.append(set(marked))
            case "ADDITEMS":
                stack[-1].update(marked)
            case "APPEND" | "APPENDS":
                items = _take(stack, 1) if op.name == "APPEND" else marked
                if not isinstance(stack[-1], Record):
                    stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                pairs = _pairs(_take(stack, 2) if op.name == "SETITEM" else marked)
                (stack[-1].entries if isinstance(stack[-1], Record) else stack[-1]).update(pairs)
            case "GLOBAL" | "EXT1" | "EXT2" | "EXT4":
                stack.append(Record(str(arg).replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(Record(".".join(_take(stack, 2))))
            case "REDUCE" | "NEWOBJ":
                stack.append(call(*_take(stack, 2)))
            case "NEWOBJ_EX":
                stack.append(Record(_take(stack, 3)[0].name))
            case "INST" | "OBJ":
                stack.append(Record(str(arg or marked[0].name).replace(" ", ".")))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Record):
                    stack[-1].state = state
            case "BINPERSID" if persistent:
                stack.append(persistent(stack.pop()))
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case _ if arg is not None and not op.stack_before:  # a number, text or bytes
                stack.append(arg)
            case name:
                raise ValueError(f"unexpected pickle instruction {name}")
    return stack.pop()


def _take(stack: list[object], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]


def _pairs(items: list[object]) -> dict[object, object]:
    return dict(zip(items[::2], items[1::2], strict=True))
