#include "dma/share.h"

#include <pthread.h>
#include <sched.h>
#include <time.h>
#include <unistd.h>

#define MAX_CHUNK_BYTES ((size_t)512 << 10)
#define HELP_FAILED (UINT32_C(1) << 31)

static int read_range(const struct shared_copy *copy, size_t start, size_t bytes)
{
    return attach_read(copy->pid, copy->to + start, copy->from + start,
                       bytes < copy->bytes - start ? bytes : copy->bytes - start);
}

static bool revoke_if_stopped(const struct shared_copy *copy, uint32_t chunks)
{
    uint32_t helper = atomic_load(&copy->share->helper);
    if (!attach_is_stopped(copy->pid, helper))
        return false;
    atomic_store(&copy->share->revoked, chunks); /* [revoked] */
    atomic_store(&copy->share->target[1], 0);
    return atomic_load(&copy->share->helper) == helper && attach_is_stopped(copy->pid, helper);
}

/* Gives whether the sender wrote all the `chunks` that it claimed. */
static bool await_help(const struct shared_copy *copy, uint32_t chunks)
{
    for (uint64_t polls = 0;; polls++) {
        uint32_t helped = atomic_load(&copy->share->helped);
        if ((helped & ~HELP_FAILED) >= chunks)
            return helped == chunks;
        if (polls <= 100000)
            continue;
        if (copy->gone(copy)) {
            attach_outlast(copy->pid);
            return false;
        }
        if (polls <= 105000)
            sched_yield();
        else if (revoke_if_stopped(copy, chunks))
            return false;
        else
            nanosleep(&(struct timespec){.tv_nsec = 2000000}, NULL);
    }
}

int share_fetch(const struct shared_copy *copy)
{
    struct share *share = copy->share;
    size_t chunk_bytes = (copy->bytes / 2 + 4095) & ~(size_t)4095;
    chunk_bytes = chunk_bytes < MAX_CHUNK_BYTES ? chunk_bytes : MAX_CHUNK_BYTES;
    uint32_t count = (uint32_t)((copy->bytes + chunk_bytes - 1) / chunk_bytes);
    uint32_t mine = 1;
    int cancel_state;
    if ((atomic_load(&share->helped) & ~HELP_FAILED) < atomic_load(&share->revoked))
        return read_range(copy, 0, copy->bytes);
    atomic_store_explicit(&share->revoked, 0, memory_order_relaxed);
    atomic_store_explicit(&share->helped, 0, memory_order_relaxed);
    atomic_store_explicit(&share->to, (uintptr_t)copy->to, memory_order_relaxed);
    atomic_store_explicit(&share->from, copy->from, memory_order_relaxed);
    atomic_store_explicit(&share->bytes, copy->bytes, memory_order_relaxed);
    atomic_store_explicit(&share->chunk_bytes, chunk_bytes, memory_order_relaxed);
    atomic_store(&share->chunks, UINT64_C(1) << 32 | count); /* [asked] */
    copy->ask(copy);
    int error = read_range(copy, 0, chunk_bytes);
    /* After a failure this still claims the rest, so that the sender stops. */
    for (; mine < count && mine < (uint32_t)atomic_fetch_add(&share->chunks, UINT64_C(1) << 32);
         mine++)
        error = error ? error : read_range(copy, mine * chunk_bytes, chunk_bytes);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    bool helped = await_help(copy, count - mine);
    pthread_setcancelstate(cancel_state, &cancel_state);
    if (helped || error)
        return error;
    return read_range(copy, mine * chunk_bytes, copy->bytes);
}

static bool write_chunk(struct share *share, uint64_t pid, uintptr_t start, uintptr_t end,
                        uint32_t chunk)
{
    uint64_t from = atomic_load(&share->from);
    uint64_t bytes = atomic_load(&share->bytes);
    uint64_t chunk_bytes = atomic_load(&share->chunk_bytes);
    uint64_t skipped = chunk * chunk_bytes;
    if (from < start || from > end || bytes > end - from || skipped >= bytes)
        return false;
    bytes = bytes - skipped < chunk_bytes ? bytes - skipped : chunk_bytes;
    atomic_store(&share->target[0], atomic_load(&share->to) + skipped);
    atomic_store(&share->target[1], bytes);
    _Static_assert(sizeof share->target == sizeof(struct iovec), "the kernel reads it as one");
    return !atomic_load(&share->revoked) && /* [revoked] */
           attach_write_once(pid, (const struct iovec *)(uintptr_t)share->target,
                             (const void *)(uintptr_t)(from + skipped), bytes);
}

bool share_help(struct share *share, uint64_t pid, uintptr_t start, uintptr_t end)
{
    uint64_t chunks = atomic_load(&share->chunks); /* [asked] */
    atomic_store(&share->helper, (uint32_t)gettid());
    if (chunks >> 32 >= (uint32_t)chunks ||
        !atomic_compare_exchange_strong(&share->chunks, &chunks, chunks - 1))
        return true;
    bool written = write_chunk(share, pid, start, end, (uint32_t)chunks - 1);
    bool usable = written || atomic_load(&share->revoked);
    if (!written)
        atomic_fetch_or(&share->helped, HELP_FAILED);
    atomic_fetch_add(&share->helped, 1);
    return usable;
}
