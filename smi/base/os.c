#include "base/os.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define STACK_BYTES ((size_t)8 << 20)

static struct timespec timespec_of(uint64_t ns)
{
    return (struct timespec){(time_t)(ns / SECOND_NS), (long)(ns % SECOND_NS)};
}

static uint64_t read_clock(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * SECOND_NS + (uint64_t)now.tv_nsec;
}

uint64_t clock_ns(void)
{
    return read_clock(CLOCK_MONOTONIC);
}

uint64_t coarse_clock_ns(void)
{
    return read_clock(CLOCK_MONOTONIC_COARSE);
}

uint64_t deadline_after(uint64_t now_ns, uint64_t timeout_ns)
{
    return timeout_ns > UINT64_MAX - now_ns ? UINT64_MAX : now_ns + timeout_ns;
}

void sleep_ns(uint64_t duration_ns)
{
    DEFER_CANCELLATION;
    struct timespec duration = timespec_of(duration_ns);
    nanosleep(&duration, NULL);
}

uint64_t random_u64(void)
{
    DEFER_CANCELLATION;
    uint64_t value = clock_ns() ^ (uint64_t)getpid() << 40; /* stands if there is no entropy yet */
    (void)!getrandom(&value, sizeof value, GRND_NONBLOCK);
    return value;
}

void close_descriptor(int *descriptor)
{
    DEFER_CANCELLATION;
    if (*descriptor >= 0)
        close(*descriptor);
    *descriptor = -1;
}

int above_stdio(int descriptor)
{
    if (descriptor < 0 || descriptor > STDERR_FILENO)
        return descriptor;
    int moved = fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close_descriptor(&descriptor);
    if (moved < 0)
        errno = EMFILE;
    return moved;
}

void event_signal(int eventfd)
{
    DEFER_CANCELLATION;
    eventfd_write(eventfd, 1);
}

void event_clear(int eventfd)
{
    DEFER_CANCELLATION;
    eventfd_read(eventfd, &(eventfd_t){0});
}

int start_thread(pthread_t *thread, void *(*run)(void *argument), void *argument)
{
    pthread_attr_t attributes;
    sigset_t all;
    sigset_t before;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int result = pthread_create(thread, &attributes, run, argument);
    if (result == EINVAL) /* the program's thread-local data comes out of the stack */
        result = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return result;
}

void futex_wait(_Atomic uint32_t *word, uint32_t expected, uint32_t mask, uint64_t deadline_ns)
{
    struct timespec deadline = timespec_of(deadline_ns);
    syscall(SYS_futex, word, FUTEX_WAIT_BITSET, expected, &deadline, NULL, mask);
}

void futex_wake(_Atomic uint32_t *word, uint32_t mask)
{
    syscall(SYS_futex, word, FUTEX_WAKE_BITSET, INT_MAX, NULL, NULL, mask);
}

void lock_acquire_slow(struct lock *lock)
{
    for (unsigned tries = 0; LOAD_RELAXED(&lock->held) || !lock_try(lock); tries++) {
        if (tries < 64)
            cpu_relax();
        else if (tries < 128)
            sched_yield();
        else
            sleep_ns(50 * MICROSECOND_NS); /* the holder may have a lower real-time priority */
    }
}
