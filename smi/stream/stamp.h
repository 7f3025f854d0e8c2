/* A stamp says which collective a channel belongs to, so that ranks that disagree on one can never
 * take each other's items for a result:
 *
 *     serial number (64 bits) | unused (8) | kind (4) | operator (32) | root (20)
 *
 * The serial number counts the collectives on a port. Point-to-point channels have the stamp 0.
 */
#ifndef SMI_STREAM_STAMP_H
#define SMI_STREAM_STAMP_H

#include "stream/wire.h"

enum kind {
    KIND_BARRIER = 1,
    KIND_BCAST,
    KIND_REDUCE,
    KIND_ALLREDUCE,
    KIND_SCATTER,
    KIND_GATHER,
    KIND_ALLGATHER,
    KIND_ALLTOALL,
    KIND_SPLIT,
    KIND_FAILURE /* an empty channel in place of the real one; the operator is the cause */
};

#define STAMP_FIRST_USER_OP 16U

static inline stamp_bits make_stamp(uint64_t serial, enum kind kind, uint32_t op, int root)
{
    uint64_t terms = (uint64_t)kind << 52 | (uint64_t)op << 20 | (uint32_t)root;
    return (stamp_bits)serial << 64 | terms;
}

static inline uint64_t stamp_serial(stamp_bits stamp)
{
    return (uint64_t)(stamp >> 64);
}

static inline enum kind stamp_kind(stamp_bits stamp)
{
    return (enum kind)(stamp >> 52 & 15);
}

static inline uint32_t stamp_op(stamp_bits stamp)
{
    return (uint32_t)(stamp >> 20);
}

/* -1 for a kind that has none. */
static inline int stamp_root(stamp_bits stamp)
{
    enum kind kind = stamp_kind(stamp);
    bool rooted =
        kind == KIND_BCAST || kind == KIND_REDUCE || kind == KIND_SCATTER || kind == KIND_GATHER;
    return rooted ? (int)(stamp & 0xfffff) : -1;
}

static inline stamp_bits failure_stamp(stamp_bits stamp, enum cause cause)
{
    return make_stamp(stamp_serial(stamp), KIND_FAILURE, cause, 0);
}

/* Whether it is of a later collective than the other. */
static inline bool stamp_after(stamp_bits stamp, stamp_bits other)
{
    return stamp_serial(stamp) > stamp_serial(other);
}

const char *kind_name(enum kind kind);
const char *op_name(unsigned op);

struct collective_text {
    char text[160];
};

/* Such as "reduce of 100 x SMI_INT32 by SMI_OP_SUM with root 2". */
struct collective_text describe_collective(stamp_bits stamp, smi_type type, uint64_t count);

#endif
