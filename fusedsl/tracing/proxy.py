"""Stands in for an array while a function is traced. All that it does goes to `session.dispatch`."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fusedsl.errors import FusionError
from fusedsl.graph.dtypes import DType, native
from fusedsl.graph.symbolic import Shape
from fusedsl.graph.views import Order
from fusedsl.runtime.kinds import kind_of
from fusedsl.runtime.kinds.cupy_arrays import CUPY
from fusedsl.runtime.kinds.kind import Kind
from fusedsl.tracing import methods
from fusedsl.tracing.numbers import force, peek, stand_in
from fusedsl.tracing.session import Session
from fusedsl.tracing.storage import Storage, ViewStep


class Proxy:
    """`isinstance` takes it for the ndarray or NumPy scalar that plain NumPy would have here."""

    __array_priority__ = 0.0

    def __init__(
        self,
        session: Session,
        storage: Storage,
        steps: tuple[ViewStep, ...] = (),
        order: Order = None,
        *,
        is_scalar: bool = False,
        writeable: bool = True,
    ) -> None:
        self._owner, self._storage, self._steps = session, storage, steps
        self._order = order if steps else storage.order
        self._is_scalar, self._writeable = is_scalar, writeable
        if steps:
            session.views[id(self)] = self

    @property
    def _session(self) -> Session:
        self._owner.require_usable()
        return self._owner

    @property
    def _shape(self) -> Shape:
        if self._steps:
            return self._steps[-1].shape
        with self._owner.lock:
            storage = self._storage
            return storage.node.shape if storage.node else self._session.described(storage).shape

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.dtype.type if self._is_scalar else np.ndarray

    @property
    def dtype(self) -> DType:
        """Rules see the native type, in which kernels get a byte-swapped array."""
        return self._stored_dtype if self._owner.site is None else native(self._stored_dtype)

    @property
    def _stored_dtype(self) -> DType:
        dtype = self._steps[-1].dtype if self._steps else self._storage.dtype
        return dtype.newbyteorder() if self._storage.is_swapped and not self._is_scalar else dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        session = self._session
        with session.lock:
            return tuple([stand_in(session, extent) for extent in self._shape])

    @shape.setter
    def shape(self, shape: Any) -> None:
        reshaped = methods.reshape(self, shape)
        if reshaped._storage is not self._storage:
            raise AttributeError(
                "Incompatible shape for in-place modification. Use `.reshape()` to make a copy."
            )
        self._steps, self._order = reshaped._steps, reshaped._order
        self._session.views[id(self)] = self

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    @property
    def device(self) -> str:
        with self._owner.lock:
            return self._session.contents(self._storage).device or self._session.default_device

    def __getattr__(self, name: str) -> Any:
        if name in methods.PROPERTIES:
            return methods.PROPERTIES[name](self)
        if name in methods.METHODS:
            return methods.METHODS[name].__get__(self)
        if not name.startswith("_"):
            if hasattr(self.__class__, name):
                return methods.unknown_attribute(self, name)
            if (kind := self._kind()) and kind.has_attribute(name):  # such as a tensor's `numpy`
                real = self._session.dispatch(methods.hand_over, (self, kind, kind.cuts_gradient(name)), {})
                return getattr(real, name)
        raise AttributeError(f"'numpy.{self.__class__.__name__}' object has no attribute {name!r}")

    def _kind(self) -> Kind | None:
        """Which other library's array this would be, if it were returned."""
        kinds, storage = self._session.kinds, vars(self).get("_storage")  # a selection may have none yet
        if storage is not None and storage.original is not None:
            return kind_of(storage.original)
        return kinds.get(self.device) if any(kinds.values()) else None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("real", "imag"):
            getattr(self, name)[...] = value
        elif name.startswith("_") or name == "shape":
            object.__setattr__(self, name, value)
        elif name == "flat":
            self.flat[:] = value
        else:
            raise FusionError(f"an array's {name!r} cannot be assigned inside a fused function")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return self._session.dispatch(
            ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs
        )

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._session.dispatch(function, args, kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return self._session.dispatch(methods.namespace, (), {})

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self._session.dispatch(methods.expose, (self,), {}), dtype, copy=copy)

    def __cupy_get_ndarray__(self) -> Any:
        """Asked for by CuPy's kernels, where code that cannot be watched calls them."""
        if self.device == "cpu":
            raise TypeError("CuPy does not take an array that is on the host")
        return self._session.dispatch(methods.hand_over, (self, CUPY), {})

    def __buffer__(self, flags: int) -> memoryview:
        return memoryview(self.__array__())

    def __getitem__(self, key: Any) -> Any:
        return self._session.dispatch(operator.getitem, (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        self._session.dispatch(operator.setitem, (self, key, value), {})

    def __len__(self) -> int:
        return force(length(self))  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[Any]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d array")
        if not self._steps and (node := self._storage.node) and node.op == "iota":
            return iter(np.arange(len(self)))  # a loop counter, which Python will want to look at
        return (self[at] for at in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __copy__(self) -> Any:
        return np.copy(self)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.copy(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._session.tape.release(self, "is pickled")
        return self._session.dispatch(methods.demand, (self,), {}).__reduce_ex__(protocol)

    def __hash__(self) -> int:
        if not self._is_scalar:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        return hash(self._session.dispatch(methods.demand, (self,), {}))

    def __index__(self) -> int:
        # NumPy tries this on every index, so an array must refuse it with no graph break.
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return int(self._session.dispatch(methods.demand, (self,), {}))

    def __round__(self, digits: Any = None) -> Any:
        if digits is None or not self._is_scalar:
            return round(self._session.dispatch(methods.demand, (self,), {}), digits)
        return np.round(self, digits)


def is_proxy(value: Any) -> bool:
    return issubclass(type(value), Proxy)


def length(array: Proxy) -> Any:
    if not array.ndim:
        raise TypeError("len() of unsized object")
    return array.shape[0]


def _operator(ufunc: Any, form: str) -> Callable[..., Any]:
    def method(self: Proxy, other: Any) -> Any:
        defers = getattr(type(other), "__array_ufunc__", True) is None
        outranks = not hasattr(other, "__array_ufunc__") and getattr(other, "__array_priority__", 0) > 0
        if defers or (outranks and not kind_of(other)):
            return NotImplemented
        if ufunc is np.multiply and self._is_scalar and isinstance(other, list | tuple):
            return other * self._session.dispatch(methods.demand, (self,), {})  # which repeats it
        if ufunc in (np.equal, np.not_equal) and isinstance(other, str | bytes):
            return np.full_like(self, ufunc is np.not_equal, dtype=bool)
        squares_booleans = ufunc is np.power and form == "" and self.dtype == bool and not self._is_scalar
        if squares_booleans and type(peek(other)) is int and other == 2:
            return np.square(self)  # NumPy's own short cut, which gives another type
        if form == "i" and not self._is_scalar:
            return ufunc(self, other, out=(self,))
        return ufunc(other, self) if form == "r" else ufunc(self, other)

    return method


def _conversion(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Proxy, *rest: Any) -> Any:
        if function in (float, complex):
            self._session.tape.release(self, "becomes a Python number")
        return function(self._session.dispatch(methods.demand, (self,), {}), *rest)

    return method


def _define_operators() -> None:
    arithmetic = {
        "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "matmul": np.matmul,
        "floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power, "divmod": np.divmod,
        "lshift": np.left_shift, "rshift": np.right_shift,
        "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    }  # fmt: skip
    comparisons = {
        "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal,
        "gt": np.greater, "ge": np.greater_equal,
    }  # fmt: skip
    unary = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}
    defined = {
        form + name: _operator(ufunc, form) for name, ufunc in arithmetic.items() for form in ("", "r", "i")
    }
    defined |= {name: _operator(ufunc, "") for name, ufunc in comparisons.items()}
    defined |= {name: lambda self, ufunc=ufunc: ufunc(self) for name, ufunc in unary.items()}
    conversions: tuple[Any, ...] = (bool, int, float, complex, repr, str, format, math.trunc)
    for function in conversions:
        defined[function.__name__] = _conversion(function)
    for name, method in defined.items():
        setattr(Proxy, f"__{name}__", method)


_define_operators()
