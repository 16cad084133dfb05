"""A builtin that tells whether ndarrays have known layouts. In Python, that is a fifth of a small call."""

import array
from collections.abc import Sequence
from typing import Any

from fusedsl.codegen.cpu.support.idioms import NDARRAY

NO_LAYOUTS = bytes(16)  # no dtype is at address 0


def packed_layouts(signatures: Sequence[Any]) -> bytes:
    """Of a shape, strides and a dtype for each array. The caller keeps the dtypes alive."""
    words = array.array("q")
    for at in range(0, len(signatures), 3):
        shape, strides, dtype = signatures[at : at + 3]
        words.extend((id(dtype), len(shape), *shape, *strides))
    return words.tobytes()


# have_layouts(packed, *arrays). A dtype that is equal but another object counts as different.
LAYOUTS_IR = f"""
declare ptr @PyBool_FromLong(i64)

@layouts_name = internal constant [13 x i8] c"have_layouts\\00"
@layouts_method = global {{ ptr, ptr, i32, ptr }}
  {{ ptr @layouts_name, ptr @have_layouts, i32 128, ptr null }}

define internal ptr @have_layouts(ptr %self, ptr %arguments, i64 %count) nounwind {{
entry:
  %packed = load ptr, ptr %arguments
  %first = call ptr @PyBytes_AsString(ptr %packed)
  br label %each_array
each_array:
  %index = phi i64 [1, %entry], [%next, %each_axis]
  %words = phi ptr [%first, %entry], [%rest, %each_axis]
  %more = icmp ult i64 %index, %count
  br i1 %more, label %kind, label %done
kind:
  %array_at = getelementptr ptr, ptr %arguments, i64 %index
  %array = load ptr, ptr %array_at
  {NDARRAY.load("%array", "rank", "shape", "strides", "dtype")}
  %axes = sext i32 %rank to i64
  %known_dtype = load ptr, ptr %words
  %known_axes_at = getelementptr i64, ptr %words, i64 1
  %known_axes = load i64, ptr %known_axes_at
  %known_shape = getelementptr i64, ptr %words, i64 2
  %known_strides = getelementptr i64, ptr %known_shape, i64 %axes
  %rest = getelementptr i64, ptr %known_strides, i64 %axes
  %next = add i64 %index, 1
  %same_dtype = icmp eq ptr %dtype, %known_dtype
  %same_rank = icmp eq i64 %axes, %known_axes
  %same_kind = and i1 %same_dtype, %same_rank
  br i1 %same_kind, label %each_axis, label %done
each_axis:
  %axis = phi i64 [0, %kind], [%next_axis, %compare]
  %has_axis = icmp ult i64 %axis, %axes
  br i1 %has_axis, label %compare, label %each_array
compare:
  %same_size = call i1 @same_word(ptr %shape, ptr %known_shape, i64 %axis)
  %same_stride = call i1 @same_word(ptr %strides, ptr %known_strides, i64 %axis)
  %same_axis = and i1 %same_size, %same_stride
  %next_axis = add i64 %axis, 1
  br i1 %same_axis, label %each_axis, label %done
done:
  %are_same = phi i64 [1, %each_array], [0, %kind], [0, %compare]
  %answer = call ptr @PyBool_FromLong(i64 %are_same)
  ret ptr %answer
}}

define internal i1 @same_word(ptr %these, ptr %those, i64 %index) nounwind {{
  %this_at = getelementptr i64, ptr %these, i64 %index
  %that_at = getelementptr i64, ptr %those, i64 %index
  %this = load i64, ptr %this_at
  %that = load i64, ptr %that_at
  %same = icmp eq i64 %this, %that
  ret i1 %same
}}
"""
