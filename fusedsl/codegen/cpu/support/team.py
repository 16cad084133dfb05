"""The persistent thread team, as LLVM IR over CPython's portable threads and locks.

One caller at a time leads the team; others run their tasks alone, so nobody queues. The leader
deals each member a range of tasks, opens a gate and starts on its own range. A member that runs
out takes from the others' ranges. So the leader never waits for a worker to wake, only for those
that passed the gate to finish what they took. Workers never touch Python objects or the GIL.
"""

from fusedsl.codegen.cpu.support.idioms import Struct, if_null

# About 0.1 ms of polling: it bridges the phases of a kernel and the calls of a tight loop.
_POLLS = 2000
# A member takes its range in this many pieces, so that a slow one leaves the rest to others.
_PIECES = 16

_PAUSES = {
    "x86_64": ("declare void @llvm.x86.sse2.pause()", "call void @llvm.x86.sse2.pause()"),
    "aarch64": ("declare void @llvm.aarch64.isb(i32)", "call void @llvm.aarch64.isb(i32 15)"),
}
_PAUSES["arm64"] = _PAUSES["aarch64"]

# `piece` counts the tasks that a member takes at a time.
_JOB = Struct(
    "ptr function", "ptr frame", "ptr shared", "ptr privates", "i64 private_bytes", "i64 members", "i64 piece"
)


def team_ir(triple: str, max_threads: int) -> str:
    declaration, pause = _PAUSES.get(triple.split("-")[0], ("", "fence seq_cst"))
    return f"""
{declaration}
declare ptr @PyThread_allocate_lock()
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare i32 @PyThread_start_new_thread(ptr, ptr)

; next task, end task, is asleep, the lock it sleeps on; padded against false sharing
%Member = type {{ i64, i64, i64, ptr, [12 x i64] }}

@members = internal global [{max_threads} x %Member] zeroinitializer, align 128
@team_size = internal global i64 0      ; 0 until the workers have started
@is_led = internal global i64 0, align 128
@job = internal global {_JOB.type} zeroinitializer, align 128
@job_number = internal global i64 0, align 128
; bit 0: workers may enter; bit 1: the leader sleeps; the rest counts the workers inside
@gate = internal global i64 0, align 128

; A forked child has none of the workers.
define void @forget_team() nounwind {{
  store i64 0, ptr @team_size
  store i64 0, ptr @is_led
  store i64 0, ptr @gate
  ret void
}}

; Call it with the GIL. If the system refuses a thread, the team is that much smaller.
define internal void @start_team(i64 %wanted) nounwind {{
entry:
  br label %enrol
enrol:
  %index = phi i64 [0, %entry], [%next, %enrolled]
  %lock = call ptr @PyThread_allocate_lock()
  {if_null("lock", "done", "prepare")}
prepare:
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  %asleep_at = getelementptr %Member, ptr @members, i64 %index, i32 2
  %lock_at = getelementptr %Member, ptr @members, i64 %index, i32 3
  store i64 0, ptr %asleep_at
  store ptr %lock, ptr %lock_at
  %next = add i64 %index, 1
  %is_leader = icmp eq i64 %index, 0
  br i1 %is_leader, label %enrolled, label %spawn
spawn:
  %argument = inttoptr i64 %index to ptr
  %thread = call i32 @PyThread_start_new_thread(ptr @worker, ptr %argument)
  %refused = icmp eq i32 %thread, -1
  br i1 %refused, label %done, label %enrolled
enrolled:
  %more = icmp ult i64 %next, %wanted
  br i1 %more, label %enrol, label %done
done:
  %count = phi i64 [%index, %enrol], [%index, %spawn], [%next, %enrolled]
  %size = call i64 @llvm.umax.i64(i64 %count, i64 1)
  store i64 %size, ptr @team_size
  ret void
}}

define internal void @worker(ptr %argument) nounwind {{
entry:
  %index = ptrtoint ptr %argument to i64
  br label %idle
idle:
  %seen = phi i64 [0, %entry], [%number, %knock], [%number, %leave], [%number, %wake_leader]
  %number = call i64 @await_job(i64 %index, i64 %seen)
  br label %knock
knock:
  %gate = load atomic i64, ptr @gate seq_cst, align 8
  %is_open = trunc i64 %gate to i1
  br i1 %is_open, label %enter, label %idle
enter:
  %joined = add i64 %gate, 4
  %attempt = cmpxchg ptr @gate, i64 %gate, i64 %joined seq_cst seq_cst
  %entered = extractvalue {{ i64, i1 }} %attempt, 1
  br i1 %entered, label %leave, label %knock
leave:
  call void @take_tasks(i64 %index)
  %before = atomicrmw sub ptr @gate, i64 4 seq_cst
  %is_awaited = icmp eq i64 %before, 6
  br i1 %is_awaited, label %wake_leader, label %idle
wake_leader:
  %lock = load ptr, ptr getelementptr (%Member, ptr @members, i64 0, i32 3)
  call void @PyThread_release_lock(ptr %lock)
  br label %idle
}}

; Poll, then sleep, until the job's number is no longer %seen.
define internal i64 @await_job(i64 %index, i64 %seen) nounwind {{
entry:
  %asleep_at = getelementptr %Member, ptr @members, i64 %index, i32 2
  %lock_at = getelementptr %Member, ptr @members, i64 %index, i32 3
  br label %poll
poll:
  %polls = phi i64 [0, %entry], [%more_polls, %rest], [0, %cancel], [0, %sleep]
  %number = load atomic i64, ptr @job_number seq_cst, align 8
  %is_new = icmp ne i64 %number, %seen
  br i1 %is_new, label %done, label %rest
rest:
  {pause}
  %more_polls = add i64 %polls, 1
  %is_patient = icmp ult i64 %more_polls, {_POLLS}
  br i1 %is_patient, label %poll, label %announce
announce:
  store atomic i64 1, ptr %asleep_at seq_cst, align 8
  %latest = load atomic i64, ptr @job_number seq_cst, align 8
  %just_came = icmp ne i64 %latest, %seen
  br i1 %just_came, label %cancel, label %sleep
cancel:
  ; A leader that cleared the flag first releases the lock, and that release must be consumed.
  %flag = atomicrmw xchg ptr %asleep_at, i64 0 seq_cst
  %unnoticed = trunc i64 %flag to i1
  br i1 %unnoticed, label %poll, label %sleep
sleep:
  %lock = load ptr, ptr %lock_at
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %poll
done:
  ret i64 %number
}}

; Empty this member's own range, which its cache may still hold from the last call, then the others.
define internal void @take_tasks(i64 %index) nounwind noinline {{
entry:
  {_JOB.load("@job")}
  %offset = mul i64 %index, %private_bytes
  %private = getelementptr i8, ptr %privates, i64 %offset
  %is_member = icmp ult i64 %index, %members
  br i1 %is_member, label %visit, label %done
visit:
  %owner = phi i64 [%index, %entry], [%neighbour, %move_on]
  %next_at = getelementptr %Member, ptr @members, i64 %owner, i32 0
  %end_at = getelementptr %Member, ptr @members, i64 %owner, i32 1
  %end = load i64, ptr %end_at
  br label %take
take:
  %first = atomicrmw add ptr %next_at, i64 %piece monotonic
  %got_some = icmp ult i64 %first, %end
  br i1 %got_some, label %run, label %move_on
run:
  %full = add i64 %first, %piece
  %last = call i64 @llvm.umin.i64(i64 %full, i64 %end)
  call void %function(ptr %frame, i64 %first, i64 %last, ptr %shared, ptr %private)
  br label %take
move_on:
  %after = add i64 %owner, 1
  %wraps = icmp eq i64 %after, %members
  %neighbour = select i1 %wraps, i64 0, i64 %after
  %is_round = icmp eq i64 %neighbour, %index
  br i1 %is_round, label %done, label %visit
done:
  ret void
}}

; Run every task, on at most %threads threads, and return when all have ended.
define internal void @run_phase(ptr %function, i64 %tasks, i64 %threads, ptr %frame, ptr %shared,
                                ptr %privates, i64 %private_bytes) nounwind {{
entry:
  %members = call i64 @llvm.umin.i64(i64 %threads, i64 %tasks)
  switch i64 %members, label %claim [i64 0, label %done
                                     i64 1, label %alone]
claim:
  %was_led = atomicrmw xchg ptr @is_led, i64 1 acquire
  %is_busy = trunc i64 %was_led to i1
  br i1 %is_busy, label %alone, label %lead
alone:
  call void %function(ptr %frame, i64 0, i64 %tasks, ptr %shared, ptr %privates)
  br label %done
lead:
  %pieces = mul i64 %members, {_PIECES}
  %share = udiv i64 %tasks, %pieces
  %piece = call i64 @llvm.umax.i64(i64 %share, i64 1)
  {_JOB.store("@job")}
  call void @deal(i64 %tasks, i64 %members)
  store atomic i64 1, ptr @gate seq_cst, align 8
  atomicrmw add ptr @job_number, i64 1 seq_cst
  call void @wake(i64 %members)
  call void @take_tasks(i64 0)
  call void @close_gate()
  store atomic i64 0, ptr @is_led release, align 8
  br label %done
done:
  ret void
}}

define internal void @deal(i64 %tasks, i64 %members) nounwind {{
entry:
  br label %give
give:
  %index = phi i64 [0, %entry], [%next, %give]
  %first = phi i64 [0, %entry], [%end, %give]
  %next = add i64 %index, 1
  %scaled = mul i64 %tasks, %next
  %end = udiv i64 %scaled, %members
  %next_at = getelementptr %Member, ptr @members, i64 %index, i32 0
  %end_at = getelementptr %Member, ptr @members, i64 %index, i32 1
  store i64 %first, ptr %next_at
  store i64 %end, ptr %end_at
  %more = icmp ult i64 %next, %members
  br i1 %more, label %give, label %done
done:
  ret void
}}

define internal void @wake(i64 %members) nounwind {{
entry:
  br label %check
check:
  %index = phi i64 [1, %entry], [%next, %step]
  %asleep_at = getelementptr %Member, ptr @members, i64 %index, i32 2
  %flag = atomicrmw xchg ptr %asleep_at, i64 0 seq_cst
  %is_asleep = trunc i64 %flag to i1
  br i1 %is_asleep, label %release, label %step
release:
  %lock_at = getelementptr %Member, ptr @members, i64 %index, i32 3
  %lock = load ptr, ptr %lock_at
  call void @PyThread_release_lock(ptr %lock)
  br label %step
step:
  %next = add i64 %index, 1
  %more = icmp ult i64 %next, %members
  br i1 %more, label %check, label %done
done:
  ret void
}}

; Let no more workers in, and wait for those inside.
define internal void @close_gate() nounwind {{
entry:
  atomicrmw sub ptr @gate, i64 1 seq_cst
  br label %poll
poll:
  %polls = phi i64 [0, %entry], [%more_polls, %rest]
  %inside = load atomic i64, ptr @gate seq_cst, align 8
  %is_empty = icmp eq i64 %inside, 0
  br i1 %is_empty, label %done, label %rest
rest:
  {pause}
  %more_polls = add i64 %polls, 1
  %is_patient = icmp ult i64 %more_polls, {_POLLS}
  br i1 %is_patient, label %poll, label %announce
announce:
  %remaining = atomicrmw add ptr @gate, i64 2 seq_cst
  %just_left = icmp eq i64 %remaining, 0
  br i1 %just_left, label %done, label %sleep
sleep:
  %lock = load ptr, ptr getelementptr (%Member, ptr @members, i64 0, i32 3)
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %done
done:
  ret void
}}
"""
