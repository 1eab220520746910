/* A board with eight CPUs, of which some have the matrix unit, on an unchanged QEMU. Preload it into a riscv64 program.
 *
 * It answers the calls about affinity itself, and runs `vmadot` when that traps. It is stricter than a board: the
 * instruction kills a thread that is merely allowed on a CPU without the unit.
 * QEMU 10.0 keeps no vector state in a signal's frame, so the handler works on the registers themselves. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <string.h>
#include <sys/syscall.h>

#include "vmadot.h"

enum { ALL_CPUS = 0xff, MOST_THREADS = 256, MOST_VLENB = 128 };

/* A test sets and reads these. */
long unit_cpus;           /* a mask */
long moves_on_trap;       /* as some vendors' kernels do, to the CPUs that have the unit */
long flipped_bits;        /* of each instruction: another core might read it otherwise */
_Atomic long multiplies;

typedef struct { _Atomic pthread_t id; _Atomic long barred, below_last; } Thread; /* zeros: anywhere, and on CPU 7 */
static Thread threads[MOST_THREADS];
static long (*real_syscall)(long, ...);

static Thread *find(pthread_t id) {
    for (Thread *thread = threads; thread < threads + MOST_THREADS; thread++) {
        pthread_t owner = 0;
        if (__c11_atomic_compare_exchange_strong(&thread->id, &owner, id, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST) || owner == id)
            return thread;
    }
    __builtin_trap();
}

static long allowed(void) { return ALL_CPUS & ~find(pthread_self())->barred; }

int sched_getcpu(void) { return 7 - find(pthread_self())->below_last; }

int pthread_setaffinity_np(pthread_t id, size_t size, const cpu_set_t *set) {
    Thread *thread = find(id);
    unsigned cpus = *(const uint8_t *)set;
    if (!cpus) return EINVAL;
    thread->barred = ALL_CPUS & ~cpus;
    if (!(cpus >> (7 - thread->below_last) & 1)) thread->below_last = __builtin_clz(cpus) - 24;
    return 0;
}

int sched_setaffinity(pid_t self, size_t size, const cpu_set_t *set) {
    return (errno = pthread_setaffinity_np(pthread_self(), size, set)) ? -1 : 0;
}

int sched_getaffinity(pid_t self, size_t size, cpu_set_t *set) {
    *(uint8_t *)memset(set, 0, size) = allowed();
    return 0;
}

long syscall(long number, ...) {
    long x[6];
    va_list given;
    va_start(given, number);
    for (int i = 0; i < 6; i++) x[i] = va_arg(given, long);
    va_end(given);
    if (number == SYS_sched_setaffinity) return sched_setaffinity(x[0], x[1], (cpu_set_t *)x[2]);
    if (number == SYS_sched_getaffinity) return sched_getaffinity(x[0], x[1], (cpu_set_t *)x[2]), sizeof(long);
    if (number == SYS_rt_sigprocmask && x[1]) { /* the handler must stay in reach */
        long blocked = *(long *)x[1] & ~(1L << (SIGILL - 1));
        return real_syscall(number, x[0], &blocked, x[2], x[3]);
    }
    return real_syscall(number, x[0], x[1], x[2], x[3], x[4], x[5]);
}

#define VECTOR(text) ".option push\n.option arch, +v\n" text "\n.option pop"
#define EACH_GROUP(move, registers, vlenb)                                                                   \
    __asm__ volatile(VECTOR(move " v0, (%0)\n" move " v8, (%1)\n" move " v16, (%2)\n" move " v24, (%3)")     \
                     : : "r"(registers), "r"(registers + 8 * vlenb), "r"(registers + 16 * vlenb),            \
                         "r"(registers + 24 * vlenb) : "memory")

static void on_trap(int number, siginfo_t *info, void *context) {
    unsigned long *pc = &((ucontext_t *)context)->uc_mcontext.__gregs[REG_PC], vlenb, vtype, vl;
    _Alignas(8) uint8_t registers[32 * MOST_VLENB];
    __asm__ volatile(VECTOR("csrr %0, vlenb\ncsrr %1, vtype\ncsrr %2, vl") : "=r"(vlenb), "=r"(vtype), "=r"(vl));
    EACH_GROUP("vs8r.v", registers, vlenb);
    uint32_t word;
    memcpy(&word, (void *)*pc, sizeof word);
    if (moves_on_trap && allowed() & ~unit_cpus) sched_setaffinity(0, sizeof unit_cpus, (cpu_set_t *)&unit_cpus);
    if (allowed() & ~unit_cpus || !vmadot(word ^ flipped_bits, registers, vlenb, vtype, vl)) {
        signal(SIGILL, SIG_DFL); /* it traps again, for good */
        return;
    }
    EACH_GROUP("vl8r.v", registers, vlenb);
    multiplies++;
    *pc += sizeof word;
}

__attribute__((constructor)) static void start(void) {
    real_syscall = dlsym(RTLD_NEXT, "syscall");
    sigaction(SIGILL, &(struct sigaction){.sa_sigaction = on_trap, .sa_flags = SA_SIGINFO}, NULL);
}
