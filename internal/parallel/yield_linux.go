package parallel

import "syscall"

// yieldCore lets the thread that is being waited for run, if the system has put
// both on one core.
func yieldCore() { _, _, _ = syscall.RawSyscall(syscall.SYS_SCHED_YIELD, 0, 0, 0) }
