"""The one native function behind every CPU launch, as LLVM IR.

It is a METH_FASTCALL builtin whose `self` is a tuple. The first item is the bytes of a `record`,
and the other items keep alive what that points to.
"""

from fusedsl.codegen.cpu.support.blocks import blocks_ir
from fusedsl.codegen.cpu.support.idioms import NDARRAY, Struct, if_null
from fusedsl.codegen.cpu.support.layouts import LAYOUTS_IR
from fusedsl.codegen.cpu.support.record import SCRATCH_ALIGNMENT, Header, ScalarKind
from fusedsl.codegen.cpu.support.team import team_ir

# Outputs and scratch of this size come from the pool. Below it, malloc recycles memory well.
POOLED_BYTES = 1 << 18
# A serial launch on arrays no larger keeps the GIL: getting it back can take a switch interval.
_BRIEF_ELEMENTS = 1024

# Places in NumPy's C API table, which are fixed for all of NumPy 2.
_ARRAY_TYPE, _NEW_FROM_DESCR, _MULTIPLY_LIST, SET_HANDLER = 2, 94, 158, 304

_HEADER = Struct(*(f"i64 {field}" for field in Header._fields))
_PHASE = Struct("ptr function", "i64 tasks", "i64 parallel")
_RESULT = Struct("ptr dtype", "i64 bytes", "i64 zeroed", "i64 rank")


def runtime_ir(triple: str, max_threads: int) -> str:
    """The entry with all that it calls. Python fills in the globals that start as null."""
    own = _DECLARATIONS + _LAUNCH + _ARGUMENTS + _RESULTS + _RUN
    return own + LAYOUTS_IR + team_ir(triple, max_threads) + blocks_ir(triple)


def _read_numpy_api(name: str, index: int) -> str:
    return (
        f"%{name}_table = load ptr, ptr @numpy_api\n"
        f"  %{name}_at = getelementptr ptr, ptr %{name}_table, i64 {index}\n"
        f"  %{name} = load ptr, ptr %{name}_at"
    )


_ARITY_MESSAGE = "a kernel was launched with the wrong number of arguments"

_DECLARATIONS = f"""
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyErr_NoMemory()
declare ptr @PyErr_Occurred()
declare void @PyErr_SetString(ptr, ptr)
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_Restore(ptr, ptr, ptr)
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare double @PyFloat_AsDouble(ptr)
declare i64 @PyLong_AsUnsignedLongLongMask(ptr)
declare ptr @PyNumber_Long(ptr)
declare ptr @PyObject_CallNoArgs(ptr)
declare i32 @PyObject_IsTrue(ptr)
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyTuple_New(i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare i64 @llvm.umax.i64(i64, i64)
declare i64 @llvm.umin.i64(i64, i64)
declare ptr @llvm.ptrmask.p0.i64(ptr, i64)
declare void @llvm.memmove.p0.p0.i64(ptr, ptr, i64, i1)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)

@numpy_api = global ptr null
@handler_capsule = global ptr null
@thread_count = global ptr null
@type_error = global ptr null

@arity_message = internal constant [{len(_ARITY_MESSAGE) + 1} x i8] c"{_ARITY_MESSAGE}\\00"
@name = internal constant [7 x i8] c"launch\\00"
; PyMethodDef, with METH_FASTCALL
@method = global {{ ptr, ptr, i32, ptr }} {{ ptr @name, ptr @launch, i32 128, ptr null }}
"""

_LAUNCH = f"""
define internal ptr @launch(ptr %self, ptr %arguments, i64 %count) nounwind {{
entry:
  %bytes = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %record = call ptr @PyBytes_AsString(ptr %bytes)
  {_HEADER.load("%record", "given", "scalars", "sizes", "phases", "results")}
  %expected = add i64 %given, %scalars
  %is_complete = icmp eq i64 %count, %expected
  br i1 %is_complete, label %lay_out, label %miscount
miscount:
  %type_error = load ptr, ptr @type_error
  call void @PyErr_SetString(ptr %type_error, ptr @arity_message)
  ret ptr null
lay_out:
  %kind_list = getelementptr i64, ptr %record, i64 {len(Header._fields)}
  %size_list = getelementptr i64, ptr %kind_list, i64 %scalars
  %phase_list = getelementptr i64, ptr %size_list, i64 %sizes
  %result_list = getelementptr [3 x i64], ptr %phase_list, i64 %phases
  %values = add i64 %expected, %results
  %slots = add i64 %values, %sizes
  %frame = alloca i64, i64 %slots
  %result_slots = getelementptr i64, ptr %frame, i64 %given
  %scalar_slots = getelementptr i64, ptr %result_slots, i64 %results
  %size_slots = getelementptr i64, ptr %scalar_slots, i64 %scalars
  %size_bytes = mul i64 %sizes, 8
  call void @llvm.memmove.p0.p0.i64(ptr %size_slots, ptr %size_list, i64 %size_bytes, i1 false)
  %numbers = getelementptr ptr, ptr %arguments, i64 %given
  %converted = call i1 @store_scalars(ptr %scalar_slots, ptr %numbers, ptr %kind_list, i64 %scalars)
  br i1 %converted, label %allocate, label %fail
allocate:
  %arrays = alloca ptr, i64 %results
  %tuple = call ptr @new_results(ptr %arrays, ptr %result_list, i64 %results)
  {if_null("tuple", "fail", "run")}
run:
  %largest_given = call i64 @store_addresses(ptr %frame, ptr %arguments, i64 %given)
  %largest_result = call i64 @store_addresses(ptr %result_slots, ptr %arrays, i64 %results)
  %largest = call i64 @llvm.umax.i64(i64 %largest_given, i64 %largest_result)
  %ran = call i1 @run_kernel(ptr %record, ptr %phase_list, ptr %frame, i64 %largest)
  br i1 %ran, label %done, label %discard
done:
  ret ptr %tuple
discard:
  call void @Py_DecRef(ptr %tuple)
  br label %fail
fail:
  ret ptr null
}}
"""

_ARGUMENTS = f"""
; Returns the most elements in any of the arrays.
define internal i64 @store_addresses(ptr %slots, ptr %arrays, i64 %count) nounwind {{
entry:
  {_read_numpy_api("multiply_list", _MULTIPLY_LIST)}
  br label %check
check:
  %index = phi i64 [0, %entry], [%next, %store]
  %largest = phi i64 [0, %entry], [%larger, %store]
  %more = icmp ult i64 %index, %count
  br i1 %more, label %store, label %done
store:
  %array_at = getelementptr ptr, ptr %arrays, i64 %index
  %array = load ptr, ptr %array_at
  {NDARRAY.load("%array", "data", "rank", "shape")}
  %slot = getelementptr ptr, ptr %slots, i64 %index
  store ptr %data, ptr %slot
  %elements = call i64 %multiply_list(ptr %shape, i32 %rank)
  %larger = call i64 @llvm.umax.i64(i64 %largest, i64 %elements)
  %next = add i64 %index, 1
  br label %check
done:
  ret i64 %largest
}}

define internal i1 @store_scalars(ptr %slots, ptr %numbers, ptr %kinds, i64 %count) nounwind {{
entry:
  br label %check
check:
  %index = phi i64 [0, %entry], [%next, %verify]
  %more = icmp ult i64 %index, %count
  br i1 %more, label %convert, label %done
convert:
  %slot = getelementptr i64, ptr %slots, i64 %index
  %number_at = getelementptr ptr, ptr %numbers, i64 %index
  %kind_at = getelementptr i64, ptr %kinds, i64 %index
  %number = load ptr, ptr %number_at
  %kind = load i64, ptr %kind_at
  switch i64 %kind, label %as_integer [i64 {ScalarKind.BOOL:d}, label %as_bool
                                       i64 {ScalarKind.FLOAT:d}, label %as_float]
as_bool:
  %truth = call i32 @PyObject_IsTrue(ptr %number)
  %wide_truth = zext i32 %truth to i64
  store i64 %wide_truth, ptr %slot
  br label %verify
as_float:
  %real = call double @PyFloat_AsDouble(ptr %number)
  store double %real, ptr %slot
  br label %verify
as_integer:
  %integer = call ptr @PyNumber_Long(ptr %number)
  {if_null("integer", "fail", "wrap")}
wrap:
  %bits = call i64 @PyLong_AsUnsignedLongLongMask(ptr %integer)
  store i64 %bits, ptr %slot
  call void @Py_DecRef(ptr %integer)
  br label %verify
verify:
  %next = add i64 %index, 1
  %error = call ptr @PyErr_Occurred()
  {if_null("error", "check", "fail")}
done:
  ret i1 true
fail:
  ret i1 false
}}
"""

_RESULTS = f"""
; A tuple of new arrays, which are also listed in %arrays.
define internal ptr @new_results(ptr %arrays, ptr %first, i64 %count) nounwind {{
entry:
  %tuple = call ptr @PyTuple_New(i64 %count)
  {if_null("tuple", "done", "check")}
check:
  %index = phi i64 [0, %entry], [%next, %keep]
  %result = phi ptr [%first, %entry], [%following, %keep]
  %more = icmp ult i64 %index, %count
  br i1 %more, label %allocate, label %done
allocate:
  {_RESULT.load("%result")}
  %shape = getelementptr i64, ptr %result, i64 4
  %strides = getelementptr i64, ptr %shape, i64 %rank
  %following = getelementptr i64, ptr %strides, i64 %rank
  %is_large = icmp uge i64 %bytes, {POOLED_BYTES}
  %maker = select i1 %is_large, ptr @new_pooled_array, ptr @new_array
  %array = call ptr %maker(ptr %dtype, i64 %rank, ptr %shape, ptr %strides)
  {if_null("array", "fail", "keep")}
keep:
  call i32 @PyTuple_SetItem(ptr %tuple, i64 %index, ptr %array)
  %array_at = getelementptr ptr, ptr %arrays, i64 %index
  store ptr %array, ptr %array_at
  {NDARRAY.load("%array", "data")}
  %cleared = mul i64 %bytes, %zeroed
  call void @llvm.memset.p0.i64(ptr %data, i8 0, i64 %cleared, i1 false)
  %next = add i64 %index, 1
  br label %check
done:
  ret ptr %tuple
fail:
  call void @Py_DecRef(ptr %tuple)
  ret ptr null
}}

define internal ptr @new_array(ptr %dtype, i64 %rank, ptr %shape, ptr %strides) nounwind noinline {{
  {_read_numpy_api("ndarray", _ARRAY_TYPE)}
  {_read_numpy_api("new_from_descr", _NEW_FROM_DESCR)}
  %axes = trunc i64 %rank to i32
  call void @Py_IncRef(ptr %dtype)  ; NumPy takes this reference over
  %array = call ptr %new_from_descr(ptr %ndarray, ptr %dtype, i32 %axes, ptr %shape, ptr %strides,
                                    ptr null, i32 0, ptr null)
  ret ptr %array
}}

; The handler is a context variable, so other threads never see ours.
define internal ptr @new_pooled_array(ptr %dtype, i64 %rank, ptr %shape, ptr %strides) nounwind {{
entry:
  %type_at = alloca ptr
  %value_at = alloca ptr
  %traceback_at = alloca ptr
  {_read_numpy_api("set_handler", SET_HANDLER)}
  %ours = load ptr, ptr @handler_capsule
  %usual = call ptr %set_handler(ptr %ours)
  {if_null("usual", "fail", "allocate")}
allocate:
  %array = call ptr @new_array(ptr %dtype, i64 %rank, ptr %shape, ptr %strides)
  call void @PyErr_Fetch(ptr %type_at, ptr %value_at, ptr %traceback_at)
  %replaced = call ptr %set_handler(ptr %usual)
  call void @Py_DecRef(ptr %replaced)
  call void @Py_DecRef(ptr %usual)
  %type = load ptr, ptr %type_at
  %value = load ptr, ptr %value_at
  %traceback = load ptr, ptr %traceback_at
  call void @PyErr_Restore(ptr %type, ptr %value, ptr %traceback)
  ret ptr %array
fail:
  ret ptr null
}}
"""

_RUN = f"""
; Start the team if this launch is the first to need it. Returns 0 with an exception set on failure.
define internal i64 @threads_for(i64 %tasks) nounwind {{
entry:
  %is_serial = icmp eq i64 %tasks, 1
  br i1 %is_serial, label %serial, label %check
check:
  %size = load i64, ptr @team_size
  %has_started = icmp ne i64 %size, 0
  br i1 %has_started, label %done, label %ask
ask:
  %thread_count = load ptr, ptr @thread_count
  %answer = call ptr @PyObject_CallNoArgs(ptr %thread_count)
  {if_null("answer", "fail", "recheck")}
recheck:
  ; Python code has run, so another thread may have started the team meanwhile.
  %wanted = call i64 @PyLong_AsUnsignedLongLongMask(ptr %answer)
  call void @Py_DecRef(ptr %answer)
  %size_now = load i64, ptr @team_size
  %is_first = icmp eq i64 %size_now, 0
  br i1 %is_first, label %start, label %check
start:
  call void @start_team(i64 %wanted)
  br label %check
done:
  %threads = call i64 @llvm.umin.i64(i64 %size, i64 %tasks)
  ret i64 %threads
serial:
  ret i64 1
fail:
  ret i64 0
}}

define internal i1 @run_kernel(ptr %record, ptr %phase_list, ptr %frame, i64 %largest) nounwind {{
entry:
  {_HEADER.load("%record", "phases", "shared_bytes", "private_bytes", "parallel_tasks")}
  %threads = call i64 @threads_for(i64 %parallel_tasks)
  %no_threads = icmp eq i64 %threads, 0
  br i1 %no_threads, label %fail, label %measure
measure:
  %all_private = mul i64 %private_bytes, %threads
  %needed = add i64 %shared_bytes, %all_private
  %padded = add i64 %needed, {SCRATCH_ALIGNMENT}
  %is_pooled = icmp uge i64 %needed, {POOLED_BYTES}
  br i1 %is_pooled, label %from_pool, label %from_heap
from_pool:
  %block = call ptr @take_block(ptr null, i64 %needed)
  br label %allocated
from_heap:
  %heap = call ptr @malloc(i64 %padded)
  br label %allocated
allocated:
  %memory = phi ptr [%block, %from_pool], [%heap, %from_heap]
  {if_null("memory", "exhausted", "align")}
align:
  %past = getelementptr i8, ptr %memory, i64 {SCRATCH_ALIGNMENT - 1}
  %shared = call ptr @llvm.ptrmask.p0.i64(ptr %past, i64 {-SCRATCH_ALIGNMENT})
  %privates = getelementptr i8, ptr %shared, i64 %shared_bytes
  %is_large = icmp ugt i64 %largest, {_BRIEF_ELEMENTS}
  %is_parallel = icmp ugt i64 %parallel_tasks, 1
  %is_long = or i1 %is_large, %is_parallel
  br i1 %is_long, label %release_gil, label %check
release_gil:
  %saved = call ptr @PyEval_SaveThread()
  br label %check
check:
  %state = phi ptr [null, %align], [%saved, %release_gil], [%state, %run]
  %index = phi i64 [0, %align], [0, %release_gil], [%next, %run]
  %more = icmp ult i64 %index, %phases
  br i1 %more, label %run, label %ran
run:
  %phase = getelementptr {_PHASE.type}, ptr %phase_list, i64 %index
  {_PHASE.load("%phase")}
  %may_share = trunc i64 %parallel to i1
  %allowed = select i1 %may_share, i64 %threads, i64 1
  call void @run_phase(ptr %function, i64 %tasks, i64 %allowed, ptr %frame, ptr %shared,
                       ptr %privates, i64 %private_bytes)
  %next = add i64 %index, 1
  br label %check
ran:
  br i1 %is_long, label %take_gil, label %clean_up
take_gil:
  call void @PyEval_RestoreThread(ptr %state)
  br label %clean_up
clean_up:
  br i1 %is_pooled, label %to_pool, label %to_heap
to_pool:
  call void @give_block(ptr null, ptr %memory, i64 0)
  ret i1 true
to_heap:
  call void @free(ptr %memory)
  ret i1 true
exhausted:
  call ptr @PyErr_NoMemory()
  br label %fail
fail:
  ret i1 false
}}
"""
