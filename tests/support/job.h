/* Runs a test as a job: one function on several ranks, which are forked processes, or threads if
 * TEST_RANKS=threads. Every rank ends by checking that its links were of the transport TEST_LINK.
 */
#ifndef TESTS_JOB_H
#define TESTS_JOB_H

#include <smi/smi.h>
#include <stdbool.h>
#include <sys/types.h>

#ifndef __cplusplus
#include <stdatomic.h>
#endif

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define MS UINT64_C(1000000)
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define MAX_TEST_RANKS 1024

/* ---- Cases ---- */

enum {
    OWN_PROCESSES = 1, /* skipped when ranks are threads */
    JOINS_ITSELF = 2,  /* the function gets no world */
    KILLS = 4,         /* ranks may end by SIGKILL; skipped where only silence shows that */
    HEAVY = 8,         /* skipped if TEST_LIGHT is set */
    NEEDS_ROOT = 16,
    NEEDS_NAMESPACES = 128,
    SHARED_MEMORY = 256, /* skipped over a network */
    NEEDS_WAKING = 512,  /* skipped over a transport that has to be polled */
    NEEDS_DIRECT = 32,   /* skipped where the kernel refuses direct copies */
    READS_STDERR = 1024, /* the ranks' stderr is kept for them to read, and shown after a failure */
    NO_SANITIZER = 64    /* it sets limits that a sanitizer's own needs exceed */
};

struct job_case {
    const char *name;
    void (*run)(smi_comm *world);
    int ranks;
    unsigned flags;
    const char *settings; /* "NAME=value NAME=value", or NULL */
};

/* CASE(function, ranks, flags, settings); the last two are optional. */
#define CASE(function, ...)                                                                        \
    {                                                                                              \
#function, function, __VA_ARGS__                                                           \
    }

enum job_result { JOB_PASSED, JOB_FAILED, JOB_SKIPPED };

enum job_result job_run(const struct job_case *one);
/* Each table ends with a zeroed case. Arguments choose the cases whose names contain them. */
int run_cases(const struct job_case *const *tables, int argc, char **argv);

/* ---- In a rank ---- */

extern __thread int rank;
extern int ranks;

const char *job_name(void);
pid_t pid_of(int other);
bool ranks_are_threads(void);
bool over(const char *transport);
bool over_net(void);
smi_status leave(smi_comm *world);        /* finalizes, in the harness's place */
void leave_early(smi_comm *world);        /* the same, which has to succeed */
__attribute__((noreturn)) void die(void); /* by SIGKILL */

const char *job_stderr(void); /* what all ranks have written so far, with READS_STDERR */

/* These go past the library, so a rank in them moves nothing. */
void meet(void);
void set_flag(int flag);
bool flag_is_set(int flag);
void await_flag(int flag);
void await_exit(int other);
#ifndef __cplusplus
_Atomic uint64_t *shared_word(int index); /* 64 of them, zero at the start */
#endif

#endif
