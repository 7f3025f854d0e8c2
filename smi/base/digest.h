/* Tells whether a buffer has changed between a call that was suspended and its repeat. */
#ifndef SMI_BASE_DIGEST_H
#define SMI_BASE_DIGEST_H

#include <stddef.h>

__extension__ typedef unsigned __int128 digest_bits;

/* Of the bytes from `start` up to `end`. The digests of a buffer's pieces add up to its own. */
digest_bits digest_of(const void *buffer, size_t start, size_t end);

#endif
