#include "base/digest.h"

#include "base/os.h"

#include <string.h>

/* Each word is multiplied by a pseudo-random number that depends on its place. */
static digest_bits weigh(uint64_t word, size_t index)
{
    uint64_t key = (index + 1) * UINT64_C(0x9e3779b97f4a7c15);
    key = (key ^ key >> 32) * UINT64_C(0xd6e8feb86659fd93);
    return (digest_bits)word * (key ^ key >> 32);
}

digest_bits digest_of(const void *buffer, size_t start, size_t end)
{
    const unsigned char *bytes = buffer;
    digest_bits sum = 0;
    for (size_t at = start, length; at < end; at += length) {
        uint64_t word = 0;
        length = min_u64(8 - at % 8, end - at);
        if (LIKELY(length == 8))
            memcpy(&word, bytes + at, 8);
        else
            memcpy((unsigned char *)&word + at % 8, bytes + at, length);
        sum += weigh(word, at / 8);
    }
    return sum;
}
