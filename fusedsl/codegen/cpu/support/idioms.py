"""Runs of instructions that the hand-written IR needs over and over."""

from collections.abc import Sequence


class Struct:
    """Each field is given as "TYPE NAME", and is loaded into or stored from the register `%NAME`."""

    def __init__(self, *fields: str) -> None:
        self._types = {name: kind for kind, _, name in (field.rpartition(" ") for field in fields)}
        self.type = f"{{ {', '.join(self._types.values())} }}"

    def load(self, pointer: str, *names: str) -> str:
        return self._each(pointer, names, "%{0} = load {1}, ptr %{0}_at")

    def store(self, pointer: str) -> str:
        return self._each(pointer, (), "store {1} %{0}, ptr %{0}_at")

    def _each(self, pointer: str, names: Sequence[str], access: str) -> str:
        return "\n  ".join(
            f"%{name}_at = getelementptr {self.type}, ptr {pointer}, i64 0, i32 {at}\n  "
            + access.format(name, kind)
            for at, (name, kind) in enumerate(self._types.items())
            if name in names or not names
        )


_OBJECT_HEAD = f"[{object.__basicsize__} x i8] head"
NDARRAY = Struct(_OBJECT_HEAD, "ptr data", "i32 rank", "ptr shape", "ptr strides", "ptr base", "ptr dtype")


def if_null(name: str, then: str, otherwise: str) -> str:
    return f"%no_{name} = icmp eq ptr %{name}, null\n  br i1 %no_{name}, label %{then}, label %{otherwise}"
