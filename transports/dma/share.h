/* Two processes sharing one copy. It is cut into chunks, which the receiver claims from the front
 * and the sender from the back. The receiver stays until the sender has finished those that it
 * claimed, since they are written into the receiver's buffer. A sender that never comes costs
 * nothing.
 *
 * A sender that is stopped must not hold the receiver, nor write when it continues. So the kernel
 * reads the target of each write from the share, where the receiver can erase it. A stopped thread
 * is in no system call, so its write has either ended or will find no target. */
#ifndef SMI_DMA_SHARE_H
#define SMI_DMA_SHARE_H

#include "dma/attach.h"

#include <stdatomic.h>

#define MIN_SHARED_BYTES ((size_t)128 << 10)

/* In memory that both can write. */
struct share {
    _Atomic uint32_t helped; /* chunks that the sender has finished, and perhaps a failure */
    _Atomic uint64_t chunks; /* unclaimed: the first << 32 | one past the last */
    /* [asked] Written before `chunks`, and fixed until all claimed chunks are finished. */
    _Atomic uint64_t to, from, bytes, chunk_bytes;
    /* [revoked] Either the sender sees `revoked` after it has set the target, or the receiver
     * erases that target. */
    _Atomic uint64_t target[2]; /* a struct iovec */
    _Atomic uint32_t revoked;   /* or 0: the share is not used until `helped` has reached this */
    _Atomic uint32_t helper;    /* the sender's thread */
};

struct shared_copy {
    struct share *share;
    uint64_t pid, from; /* the sender's */
    unsigned char *to;
    size_t bytes;
    void (*ask)(const struct shared_copy *copy); /* gets the sender to look */
    bool (*gone)(const struct shared_copy *copy);
};

int share_fetch(const struct shared_copy *copy); /* gives 0 or an errno */

static inline bool share_wants_help(struct share *share)
{
    uint64_t chunks = atomic_load(&share->chunks); /* [asked] */
    return chunks >> 32 < (uint32_t)chunks;
}

/* The sender's: does one chunk, if there still is one. It lends only the memory from `start` up to
 * `end`. Gives false if it could not, and should not try again. */
bool share_help(struct share *share, uint64_t pid, uintptr_t start, uintptr_t end);

#endif
