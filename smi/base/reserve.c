#include "base/reserve.h"

#include "base/os.h"

#include <stdlib.h>

#define BLOCK_BYTES 128
#define BLOCKS 16384

/* Its pages cost nothing until they are used. */
static _Alignas(64) unsigned char reserve[BLOCKS][BLOCK_BYTES];
static uint16_t run_lengths[BLOCKS]; /* in blocks, at the first block of each allocation */
static struct lock lock;
static _Atomic unsigned allocations;

void *reserve_malloc(size_t bytes)
{
    void *memory = malloc(bytes);
    if (LIKELY(memory))
        return memory;
    size_t wanted = bytes / BLOCK_BYTES + 1;
    lock_acquire(&lock);
    for (size_t start = 0, end = 0; !memory && end < BLOCKS;) {
        if (run_lengths[end]) {
            start = end += run_lengths[end];
        }
        else if (++end - start == wanted) {
            run_lengths[start] = (uint16_t)wanted;
            memory = reserve[start];
            allocations++;
        }
    }
    lock_release(&lock);
    return memory;
}

void reserve_free(void *memory)
{
    size_t block = ((uintptr_t)memory - (uintptr_t)reserve) / BLOCK_BYTES;
    if (LIKELY(block >= BLOCKS)) {
        free(memory);
        return;
    }
    lock_acquire(&lock);
    run_lengths[block] = 0;
    allocations--;
    lock_release(&lock);
}

bool reserve_is_in_use(void)
{
    return allocations != 0;
}
