"""The pool of large memory blocks, as LLVM IR for a NumPy memory handler (NEP 49).

An array made under the handler owns its data like any other, and NumPy gives the block back when
the array dies. So the pool needs no view of its own on who refers to what.
"""

from fusedsl.codegen.cpu.support.idioms import if_null

ALIGNMENT = 4096
_SLOTS = 64
# Blocks start this many different numbers of pages into their memory. On huge pages, equal
# offsets would put the same element of every output in the same cache set.
_COLOURS = 16
_HUGE_PAGE_BYTES = 4 << 20  # NumPy asks for huge pages from the same size
_MADV_HUGEPAGE = 14


def blocks_ir(triple: str) -> str:
    advise = f"call i32 @madvise(ptr %block, i64 %size, i32 {_MADV_HUGEPAGE})" if "linux" in triple else ""
    name = "fusedsl_pool".ljust(127, "\0").replace("\0", r"\00")
    return f"""
declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @madvise(ptr, i64, i32)

; PyDataMem_Handler: name, version, context and the four functions
@handler = global {{ [127 x i8], i8, ptr, ptr, ptr, ptr, ptr }} {{ [127 x i8] c"{name}", i8 1, ptr null,
    ptr @take_block, ptr @take_zeroed_block, ptr @resize_block, ptr @give_block }}

; Idle blocks, oldest first. The two words before a block hold what malloc gave, and the capacity.
@idle = internal global [{_SLOTS} x ptr] zeroinitializer
@idle_count = internal global i64 0
@idle_bytes = global i64 0
@idle_limit = global i64 0
@idle_limit_on_miss = global i64 0
@colour = internal global i64 0
@pool_lock = internal global i64 0

; NumPy and the launcher call with the GIL, so the lock is never held across a fork.
define internal void @lock_pool() nounwind {{
entry:
  br label %try
try:
  %was = atomicrmw xchg ptr @pool_lock, i64 1 acquire
  %is_held = trunc i64 %was to i1
  br i1 %is_held, label %try, label %done
done:
  ret void
}}

define internal void @unlock_pool() nounwind {{
  store atomic i64 0, ptr @pool_lock release, align 8
  ret void
}}

define internal i64 @capacity(ptr %block) nounwind {{
  %at = getelementptr i64, ptr %block, i64 -1
  %capacity = load i64, ptr %at
  ret i64 %capacity
}}

define internal void @free_block(ptr %block) nounwind {{
  %at = getelementptr ptr, ptr %block, i64 -2
  %memory = load ptr, ptr %at
  call void @free(ptr %memory)
  ret void
}}

define internal ptr @remove_idle(i64 %slot) nounwind noinline {{
  %at = getelementptr ptr, ptr @idle, i64 %slot
  %block = load ptr, ptr %at
  %count = load i64, ptr @idle_count
  %fewer = sub i64 %count, 1
  store i64 %fewer, ptr @idle_count
  %later = sub i64 %fewer, %slot
  %later_bytes = mul i64 %later, 8
  %after = getelementptr ptr, ptr %at, i64 1
  call void @llvm.memmove.p0.p0.i64(ptr %at, ptr %after, i64 %later_bytes, i1 false)
  %capacity = call i64 @capacity(ptr %block)
  %bytes = load i64, ptr @idle_bytes
  %less = sub i64 %bytes, %capacity
  store i64 %less, ptr @idle_bytes
  ret ptr %block
}}

; Free the oldest blocks until at most %limit bytes are idle and a slot is open. Needs the lock.
define internal void @trim(i64 %limit) nounwind noinline {{
entry:
  br label %check
check:
  %bytes = load i64, ptr @idle_bytes
  %count = load i64, ptr @idle_count
  %is_over = icmp ugt i64 %bytes, %limit
  %is_full = icmp eq i64 %count, {_SLOTS}
  %must = or i1 %is_over, %is_full
  br i1 %must, label %evict, label %done
evict:
  %oldest = call ptr @remove_idle(i64 0)
  call void @free_block(ptr %oldest)
  br label %check
done:
  ret void
}}

define void @empty_pool() nounwind noinline {{
  call void @lock_pool()
  call void @trim(i64 0)
  call void @unlock_pool()
  ret void
}}

; The most recently used block that wastes at most a quarter of %size, or else a new one.
define internal ptr @take_block(ptr %context, i64 %size) nounwind noinline {{
entry:
  call void @lock_pool()
  %count = load i64, ptr @idle_count
  %tolerated = lshr i64 %size, 2
  br label %search
search:
  %left = phi i64 [%count, %entry], [%slot, %compare]
  %none = icmp eq i64 %left, 0
  br i1 %none, label %miss, label %compare
compare:
  %slot = sub i64 %left, 1
  %at = getelementptr ptr, ptr @idle, i64 %slot
  %candidate = load ptr, ptr %at
  %capacity = call i64 @capacity(ptr %candidate)
  %waste = sub i64 %capacity, %size
  %fits = icmp ule i64 %waste, %tolerated
  br i1 %fits, label %hit, label %search
hit:
  call ptr @remove_idle(i64 %slot)
  call void @unlock_pool()
  ret ptr %candidate
miss:
  %limit = load i64, ptr @idle_limit_on_miss
  call void @trim(i64 %limit)
  call void @unlock_pool()
  %fresh = call ptr @new_block(i64 %size)
  {if_null("fresh", "retry", "done")}
retry:
  call void @empty_pool()
  %second = call ptr @new_block(i64 %size)
  ret ptr %second
done:
  ret ptr %fresh
}}

define internal ptr @new_block(i64 %size) nounwind noinline {{
entry:
  %padded = add i64 %size, {(_COLOURS + 1) * ALIGNMENT}
  %memory = call ptr @malloc(i64 %padded)
  {if_null("memory", "fail", "place")}
place:
  %turn = atomicrmw add ptr @colour, i64 5 monotonic
  %colour = urem i64 %turn, {_COLOURS}
  %shift = mul i64 %colour, {ALIGNMENT}
  %shifted = getelementptr i8, ptr %memory, i64 %shift
  %past = getelementptr i8, ptr %shifted, i64 {16 + ALIGNMENT - 1}
  %block = call ptr @llvm.ptrmask.p0.i64(ptr %past, i64 {-ALIGNMENT})
  %memory_at = getelementptr ptr, ptr %block, i64 -2
  %capacity_at = getelementptr i64, ptr %block, i64 -1
  store ptr %memory, ptr %memory_at
  store i64 %size, ptr %capacity_at
  %is_huge = icmp uge i64 %size, {_HUGE_PAGE_BYTES}
  br i1 %is_huge, label %advise, label %done
advise:
  {advise}
  br label %done
done:
  ret ptr %block
fail:
  ret ptr null
}}

define internal void @give_block(ptr %context, ptr %block, i64 %size) nounwind noinline {{
entry:
  {if_null("block", "done", "weigh")}
weigh:
  %capacity = call i64 @capacity(ptr %block)
  %limit = load i64, ptr @idle_limit
  %is_too_large = icmp ugt i64 %capacity, %limit
  br i1 %is_too_large, label %release, label %keep
release:
  call void @free_block(ptr %block)
  br label %done
keep:
  call void @lock_pool()
  %room = sub i64 %limit, %capacity
  call void @trim(i64 %room)
  %count = load i64, ptr @idle_count
  %at = getelementptr ptr, ptr @idle, i64 %count
  store ptr %block, ptr %at
  %more = add i64 %count, 1
  store i64 %more, ptr @idle_count
  %bytes = load i64, ptr @idle_bytes
  %total = add i64 %bytes, %capacity
  store i64 %total, ptr @idle_bytes
  call void @unlock_pool()
  br label %done
done:
  ret void
}}

define internal ptr @take_zeroed_block(ptr %context, i64 %count, i64 %itemsize) nounwind {{
entry:
  %size = mul i64 %count, %itemsize
  %block = call ptr @take_block(ptr null, i64 %size)
  {if_null("block", "done", "clear")}
clear:
  call void @llvm.memset.p0.i64(ptr %block, i8 0, i64 %size, i1 false)
  br label %done
done:
  ret ptr %block
}}

; For ndarray.resize.
define internal ptr @resize_block(ptr %context, ptr %old, i64 %size) nounwind {{
entry:
  %new = call ptr @take_block(ptr null, i64 %size)
  %failed = icmp eq ptr %new, null
  %is_first = icmp eq ptr %old, null
  %nothing_to_move = or i1 %failed, %is_first
  br i1 %nothing_to_move, label %done, label %move
move:
  %capacity = call i64 @capacity(ptr %old)
  %kept = call i64 @llvm.umin.i64(i64 %capacity, i64 %size)
  call void @llvm.memmove.p0.p0.i64(ptr %new, ptr %old, i64 %kept, i1 false)
  call void @give_block(ptr null, ptr %old, i64 0)
  br label %done
done:
  ret ptr %new
}}
"""
