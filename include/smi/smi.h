/* SMI: typed streams between ranks.
 *
 * A rank opens a channel to a (rank, port) and pushes items; the other rank pops them. Every call
 * gives an smi_status, and smi_last_error() explains a failure; SMI_END and SMI_AGAIN are none. A
 * failed open leaves its pointers as they were. A call "waits" if it may sleep: such a call can
 * also give SMI_ERR_TIMEOUT or SMI_ERR_INTERRUPTED. Those and SMI_AGAIN take nothing, so the same
 * call can be repeated. The `timeout_ns` of a call named _timed may be SMI_FOREVER, and with 0 the
 * call does what it can without waiting. One thread at a time uses an end, and so a peer's port in
 * one direction.
 */
#ifndef SMI_SMI_H
#define SMI_SMI_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SMI_API __attribute__((visibility("default")))

/* ---- Types ---- */

typedef struct smi_comm smi_comm; /* a group of ranks; a process may hold several worlds */
typedef struct smi_tx smi_tx;     /* the sending end of a channel */
typedef struct smi_rx smi_rx;     /* the receiving end */
typedef struct smi_set smi_set;   /* ends that one thread waits on together */

typedef enum smi_status {
    SMI_OK = 0,
    SMI_END,             /* the channel has no more items */
    SMI_AGAIN,           /* a try call would have had to wait */
    SMI_ERR_INVALID,     /* a bad argument or setting */
    SMI_ERR_BUSY,        /* the port, the rank of a job, or the world is in use */
    SMI_ERR_MISMATCH,    /* the two sides declared different things */
    SMI_ERR_CLOSED,      /* the channel was closed before its end */
    SMI_ERR_PEER_LOST,   /* the peer died or left */
    SMI_ERR_TIMEOUT,     /* the time allowed has passed */
    SMI_ERR_NO_MEMORY,   /* memory or descriptors ran out */
    SMI_ERR_INTERRUPTED, /* by smi_interrupt() or smi_interrupt_world() */
    SMI_ERR_UNSUPPORTED, /* no usable transport, or a feature that this build lacks */
    SMI_ERR_CORRUPT,     /* a peer's control words make no sense */
    SMI_ERR_SYSTEM       /* any other refusal by the operating system */
} smi_status;

typedef uint64_t smi_type;
#define SMI_INT8 UINT64_C(1)
#define SMI_INT16 UINT64_C(2)
#define SMI_INT32 UINT64_C(3)
#define SMI_INT64 UINT64_C(4)
#define SMI_UINT8 UINT64_C(5)
#define SMI_UINT16 UINT64_C(6)
#define SMI_UINT32 UINT64_C(7)
#define SMI_UINT64 UINT64_C(8)
#define SMI_FLOAT32 UINT64_C(9)
#define SMI_FLOAT64 UINT64_C(10)
/* Opaque items of 1 to SMI_MAX_RECORD_BYTES bytes. */
#define SMI_RECORD(bytes) (UINT64_C(0x80000000) + SMI_CAST_(smi_type, bytes))

/* Integers wrap. A floating-point MIN or MAX is NaN if either operand is, and takes -0 as less than
 * +0. The bitwise ones are for integers. smi_op_create() makes more. */
typedef enum smi_op {
    SMI_OP_SUM = 1,
    SMI_OP_PROD,
    SMI_OP_MIN,
    SMI_OP_MAX,
    SMI_OP_AND,
    SMI_OP_OR,
    SMI_OP_XOR,
    SMI_OP_RANGE_ = 0x7fffffff
} smi_op;

#define SMI_UNBOUNDED UINT64_MAX /* a count: the channel ends when its sender closes it */
#define SMI_ANY_SOURCE (-1)      /* a source: whichever rank has a channel waiting */
#define SMI_FOREVER UINT64_MAX   /* a timeout */
#define SMI_NO_COLOR (-1)        /* a color: this rank joins no part of a split */

#define SMI_MAX_PORT 65535
#define SMI_MAX_RECORD_BYTES (16 << 20)
#define SMI_MAX_CAPACITY_BYTES (1 << 30)
#define SMI_MAX_HOST_RANKS 4096
#define SMI_MAX_RANKS (1 << 20)

typedef struct {
    int source;
    uint64_t count;
} smi_envelope;

/* Start from SMI_OPTIONS_INIT, or name the fields. A NULL pointer or a zero field means the
 * default. */
typedef struct smi_options {
    size_t size; /* sizeof(smi_options) */
    /* How many items the sender can be ahead of its receiver without waiting. The sender sets it,
     * and it stays with the (destination, port). The default is 4 KiB, or one item. */
    uint64_t capacity;
    /* The longest that any one call on this end waits, the open included. The default is for ever,
     * so give a deadline that has passed as 1. */
    uint64_t timeout_ns;
} smi_options;
#define SMI_OPTIONS_INIT                                                                           \
    {                                                                                              \
        sizeof(smi_options), 0, 0                                                                  \
    }

/* ---- Worlds ---- */

/* Joins the job that the launcher or SMI_JOB names, and waits for all its ranks. A process started
 * alone becomes a world of one. May be called again after smi_finalize(). */
SMI_API smi_status smi_init(smi_comm **world);

/* Joins the job `name` of this user on this host, and waits for all its ranks, for `timeout_ns` at
 * most (0: SMI_JOIN_TIMEOUT). The name is free for a new world as soon as this one is complete. */
SMI_API smi_status smi_join(const char *name, int rank, int size, uint64_t timeout_ns,
                            smi_comm **world);

/* Gathers `bytes` from every rank into `all`, in rank order, and gives 0 on success. */
typedef int smi_allgather_fn(void *context, const void *mine, void *all, size_t bytes);

/* Makes a world of ranks that can already exchange data. <smi/mpi.h> is built on it. Waits. */
SMI_API smi_status smi_init_with(int rank, int size, smi_allgather_fn *allgather, void *context,
                                 smi_comm **world);

/* Leaves the world and frees its ends, sets and communicators, so every other thread must be done
 * with them. If it notices one that is waiting, it gives SMI_ERR_BUSY and leaves the world as it
 * was; that is no substitute for joining them. What was pushed stays readable for the
 * peers, but a channel that is unfinished ends for them in SMI_ERR_PEER_LOST. Not collective, and
 * never waits for a pop, except where docs/collectives.md says. It does wait for items that this
 * rank has yet to pass on in a collective channel, and for other hosts to hold what was pushed. It
 * fails if a peer may not have got that, and names the peer, unless an earlier call has. An
 * interrupt that comes while it waits ends it in that way; earlier ones are ignored. The world is
 * gone after any status but SMI_ERR_BUSY. exit() delivers likewise, and reports on stderr. */
SMI_API smi_status smi_finalize(smi_comm *world);

/* Has every thread that waits or polls in this world call `callback` now and then, so that another
 * library can make progress. It must not call SMI. A world has one at most, and a second gives
 * SMI_ERR_BUSY; <smi/mpi.h> sets it. */
typedef void smi_wait_fn(void *context);
SMI_API smi_status smi_on_wait(smi_comm *world, smi_wait_fn *callback, void *context);

SMI_API int smi_rank(const smi_comm *comm); /* -1 for NULL */
SMI_API int smi_size(const smi_comm *comm); /* -1 for NULL */

/* This thread's last failure: the cause, rank and port. */
SMI_API const char *smi_last_error(void);
SMI_API const char *smi_status_name(smi_status status); /* such as "SMI_ERR_BUSY" */
SMI_API const char *smi_version(void);

/* Makes every wait in progress in this process give SMI_ERR_INTERRUPTED; with none in progress, the
 * next one. Safe in a signal handler. */
SMI_API void smi_interrupt(void);
/* The same for every wait in this rank's part of that world, now and until smi_finalize() begins,
 * so a thread that is between two waits cannot miss it. Calls that need not wait still succeed.
 * Anything but a live world gives SMI_ERR_INVALID, and leaves smi_last_error() as it was. */
SMI_API smi_status smi_interrupt_world(smi_comm *world);

/* ---- Opening and closing ---- */

/* The k-th channel opened to (dest, port) meets the k-th that dest opens from this rank on that
 * port. Neither open waits for the other; smi_open_send() waits only behind unread channels. */
SMI_API smi_status smi_open_send(smi_comm *comm, int dest, int port, smi_type type, uint64_t count,
                                 const smi_options *options, smi_tx **tx);
SMI_API smi_status smi_open_recv(smi_comm *comm, int source, int port, smi_type type,
                                 uint64_t count, const smi_options *options, smi_rx **rx);

/* Waits to learn the sender and the count that it declared. */
SMI_API smi_status smi_probe(smi_rx *rx, smi_envelope *envelope);
SMI_API smi_status smi_try_probe(smi_rx *rx, smi_envelope *envelope);
SMI_API smi_status smi_probe_timed(smi_rx *rx, smi_envelope *envelope, uint64_t timeout_ns);

/* Closing always frees the end, and waits for nothing but posted buffers. NULL is harmless.
 * A sender that closes short of its count gets SMI_ERR_CLOSED, as its receiver does. */
SMI_API smi_status smi_close_send(smi_tx *tx);
/* Closes without waiting; the receiver gets the items so far and then SMI_ERR_CLOSED. */
SMI_API smi_status smi_abort_send(smi_tx *tx);
/* Discards whatever was not popped; the sender gets SMI_ERR_CLOSED. But after a timeout, an
 * interrupt or SMI_AGAIN, a point-to-point end that has shown nothing of its channel leaves that
 * for the next. */
SMI_API smi_status smi_close_recv(smi_rx *rx);
/* Always declines the channel, even one that is still to come, and does not wait: posted buffers
 * are given back as they are. */
SMI_API smi_status smi_abort_recv(smi_rx *rx);

/* ---- One item ----
 * These take the item's size from the pointer's type. The plain forms wait for room or for an item,
 * the try forms give SMI_AGAIN instead, and the timed forms SMI_ERR_TIMEOUT (at once, for 0). A
 * pushed item reaches its receiver within about a millisecond, and at once if it is the count's
 * last or if this thread goes on to wait in any SMI call. A pop past the last item gives SMI_END.
 */

#define smi_push(tx, ...) smi_push_inline_((tx), SMI_ITEM_(__VA_ARGS__), SMI_WAIT_, 0)
#define smi_pop(rx, ...) smi_pop_inline_((rx), SMI_ITEM_(__VA_ARGS__), SMI_WAIT_, 0)
#define smi_try_push(tx, ...) smi_push_inline_((tx), SMI_ITEM_(__VA_ARGS__), SMI_TRY_, 0)
#define smi_try_pop(rx, ...) smi_pop_inline_((rx), SMI_ITEM_(__VA_ARGS__), SMI_TRY_, 0)
#define smi_push_timed(tx, item, timeout_ns)                                                       \
    smi_push_inline_((tx), SMI_ITEM_(item), SMI_TIMED_, (timeout_ns))
#define smi_pop_timed(rx, item, timeout_ns)                                                        \
    smi_pop_inline_((rx), SMI_ITEM_(item), SMI_TIMED_, (timeout_ns))

/* The calls behind them, for bindings too. */
SMI_API smi_status smi_push_item(smi_tx *tx, const void *item, size_t size);
SMI_API smi_status smi_pop_item(smi_rx *rx, void *item, size_t size);
SMI_API smi_status smi_try_push_item(smi_tx *tx, const void *item, size_t size);
SMI_API smi_status smi_try_pop_item(smi_rx *rx, void *item, size_t size);
SMI_API smi_status smi_push_item_timed(smi_tx *tx, const void *item, size_t size,
                                       uint64_t timeout_ns);
SMI_API smi_status smi_pop_item_timed(smi_rx *rx, void *item, size_t size, uint64_t timeout_ns);

/* Sends what was pushed, now. Does not wait. */
SMI_API smi_status smi_flush(smi_tx *tx);

/* ---- Many items ----
 * `done` may be NULL and is right on every status. A pop that the channel's end cuts short gives
 * SMI_END. The try forms move what they can, and give SMI_AGAIN unless that was all. A timeout
 * runs from the call's first wait, and progress does not restart it. A call that is busy copying
 * can overrun it. A pop may overwrite all of its buffer, and what lies past `done` means nothing.
 */

SMI_API smi_status smi_push_n(smi_tx *tx, const void *items, size_t n, size_t *done);
SMI_API smi_status smi_pop_n(smi_rx *rx, void *items, size_t n, size_t *done);
SMI_API smi_status smi_try_push_n(smi_tx *tx, const void *items, size_t n, size_t *done);
SMI_API smi_status smi_try_pop_n(smi_rx *rx, void *items, size_t n, size_t *done);
SMI_API smi_status smi_push_n_timed(smi_tx *tx, const void *items, size_t n, size_t *done,
                                    uint64_t timeout_ns);
SMI_API smi_status smi_pop_n_timed(smi_rx *rx, void *items, size_t n, size_t *done,
                                   uint64_t timeout_ns);

/* ---- Posted buffers ----
 * Posting does not wait. The buffer is lent until the end is waited on or closed; meanwhile any SMI
 * wait moves it, and so does the service thread. Posts queue in order, and later pushes or pops on
 * the end go behind them. */

SMI_API smi_status smi_post_send(smi_tx *tx, const void *items, size_t n);
SMI_API smi_status smi_post_recv(smi_rx *rx, void *items, size_t n);

/* Waits for all the end's posted buffers. `done` (may be NULL) counts their items that have moved.
 * After SMI_AGAIN, a timeout or an interrupt the buffers are still lent. */
SMI_API smi_status smi_wait_send(smi_tx *tx, size_t *done);
SMI_API smi_status smi_wait_recv(smi_rx *rx, size_t *done);
SMI_API smi_status smi_try_wait_send(smi_tx *tx, size_t *done);
SMI_API smi_status smi_try_wait_recv(smi_rx *rx, size_t *done);
SMI_API smi_status smi_wait_send_timed(smi_tx *tx, size_t *done, uint64_t timeout_ns);
SMI_API smi_status smi_wait_recv_timed(smi_rx *rx, size_t *done, uint64_t timeout_ns);

/* ---- In place ----
 * Reserve and peek wait for `min` contiguous, naturally aligned items and lend as many as there
 * are; fewer come only at the channel's end. `min` is at most the capacity (or 64 KiB, if that is
 * more); with 0 they do not wait. Commit and consume take the first n items of the loan. The rest
 * stays lent until the next push, pop, post, reserve or peek on the end, or its close. */

SMI_API smi_status smi_reserve(smi_tx *tx, size_t min, void **items, size_t *n);
SMI_API smi_status smi_try_reserve(smi_tx *tx, size_t min, void **items, size_t *n);
SMI_API smi_status smi_reserve_timed(smi_tx *tx, size_t min, void **items, size_t *n,
                                     uint64_t timeout_ns);
SMI_API smi_status smi_commit(smi_tx *tx, size_t n);
SMI_API smi_status smi_peek(smi_rx *rx, size_t min, const void **items, size_t *n);
SMI_API smi_status smi_try_peek(smi_rx *rx, size_t min, const void **items, size_t *n);
SMI_API smi_status smi_peek_timed(smi_rx *rx, size_t min, const void **items, size_t *n,
                                  uint64_t timeout_ns);
SMI_API smi_status smi_consume(smi_rx *rx, size_t n);

/* ---- A whole channel in one call ----
 * smi_send() waits only for room. smi_try_send() sends all of it, or gives SMI_AGAIN and sends
 * nothing; the port's buffer grows to hold one such message, of SMI_MAX_CAPACITY_BYTES at most.
 * A channel longer than `max` is a mismatch, and a shorter one is not: `got`, which may be NULL,
 * has its length. For a capacity, open the end yourself.
 *
 * A receive that ends early may have written to `items`, and leaves the whole message for the next.
 * A send that ends early goes on where it stopped if it is repeated with the same items. Otherwise
 * the message is withdrawn: smi_recv() passes over it if it fits, and an end gets SMI_ERR_CLOSED
 * within it. An interrupted smi_recv() with no memory to keep what has come declines the message,
 * and gives SMI_ERR_CLOSED. */

SMI_API smi_status smi_send(smi_comm *comm, int dest, int port, smi_type type, const void *items,
                            size_t n);
SMI_API smi_status smi_try_send(smi_comm *comm, int dest, int port, smi_type type,
                                const void *items, size_t n);
SMI_API smi_status smi_send_timed(smi_comm *comm, int dest, int port, smi_type type,
                                  const void *items, size_t n, uint64_t timeout_ns);
SMI_API smi_status smi_recv(smi_comm *comm, int source, int port, smi_type type, void *items,
                            size_t max, smi_envelope *got);
SMI_API smi_status smi_try_recv(smi_comm *comm, int source, int port, smi_type type, void *items,
                                size_t max, smi_envelope *got);
SMI_API smi_status smi_recv_timed(smi_comm *comm, int source, int port, smi_type type, void *items,
                                  size_t max, smi_envelope *got, uint64_t timeout_ns);

/* ---- Wait sets ----
 * An end is ready when a try push or try pop of one item would not give SMI_AGAIN, so also at its
 * end and after a failure; with buffers posted, when they are done. Ready ends take turns. An end
 * is in one set at most, of its own world, and leaves it when it is closed. One thread at a time
 * uses a set and its ends. */

typedef struct {
    smi_tx *tx; /* the ready end: one of these two is NULL */
    smi_rx *rx;
    void *tag; /* as given when the end was added */
} smi_ready;

SMI_API smi_status smi_set_create(smi_comm *comm, smi_set **set);
SMI_API smi_status smi_set_destroy(smi_set *set); /* the ends stay open; NULL is harmless */
SMI_API smi_status smi_set_add_send(smi_set *set, smi_tx *tx, void *tag);
SMI_API smi_status smi_set_add_recv(smi_set *set, smi_rx *rx, void *tag);
SMI_API smi_status smi_set_remove_send(smi_set *set, smi_tx *tx);
SMI_API smi_status smi_set_remove_recv(smi_set *set, smi_rx *rx);

/* Waits for a ready end, for `timeout_ns` at most (or SMI_FOREVER). An empty set gives SMI_END. */
SMI_API smi_status smi_set_wait(smi_set *set, uint64_t timeout_ns, smi_ready *ready);
SMI_API smi_status smi_set_try_wait(smi_set *set, smi_ready *ready);

/* A descriptor for poll or epoll, readable when an end may be ready. Call smi_set_try_wait() until
 * it gives SMI_AGAIN before you sleep on it again. The set owns it: neither read nor close it. */
SMI_API smi_status smi_set_descriptor(smi_set *set, int *descriptor);

/* ---- Collective channels ----
 * Every rank opens a collective with the same arguments, and those on one port in the same order.
 * Their ports are separate from the ports above. An open waits only behind unfinished collectives.
 * The ends are ordinary ones; a rank gets NULL for an end that it does not have, and may pass NULL
 * for that pointer. Items are forwarded and combined in the background, also after a close. A rank
 * can be its capacity ahead of the slowest, its own pops included. A scatter's or gather's count is
 * per rank, and the root's end carries every rank's block in rank order. The others may be
 * unbounded.
 *
 *                  tx            rx
 *     bcast        the root      the others
 *     reduce       every rank    the root
 *     allreduce    every rank    every rank
 *     scatter      the root      every rank
 *     gather       every rank    the root
 */

SMI_API smi_status smi_open_bcast(smi_comm *comm, int root, int port, smi_type type, uint64_t count,
                                  const smi_options *options, smi_tx **tx, smi_rx **rx);
SMI_API smi_status smi_open_reduce(smi_comm *comm, int root, int port, smi_type type, smi_op op,
                                   uint64_t count, const smi_options *options, smi_tx **tx,
                                   smi_rx **rx);
SMI_API smi_status smi_open_allreduce(smi_comm *comm, int port, smi_type type, smi_op op,
                                      uint64_t count, const smi_options *options, smi_tx **tx,
                                      smi_rx **rx);
SMI_API smi_status smi_open_scatter(smi_comm *comm, int root, int port, smi_type type,
                                    uint64_t count, const smi_options *options, smi_tx **tx,
                                    smi_rx **rx);
SMI_API smi_status smi_open_gather(smi_comm *comm, int root, int port, smi_type type,
                                   uint64_t count, const smi_options *options, smi_tx **tx,
                                   smi_rx **rx);

/* ---- Collectives on whole buffers ----
 * One at a time on a communicator, and in the same order on all its ranks. They wait until this
 * rank's part is done. `n` counts the items of one rank's block. `in` may be the same as `out`, and
 * is then read as if it had been copied first. A gather's or allgather's may also be this rank's
 * block of `out`, and a scatter's `out` this rank's block of `in`. A buffer that a rank does not
 * use may be NULL.
 *
 * After a timeout, an interrupt or SMI_ERR_NO_MEMORY the call is suspended. Repeat it, timed or
 * not, with its buffers as they are, and it goes on. Another collective on the communicator fails
 * it for the other ranks instead. So may waiting more than a second to repeat it, unless it timed
 * out. A repeat that comes too late, or has other buffers or data, breaks the communicator: it and
 * all later ones of these calls give SMI_ERR_CLOSED. See docs/timeouts.md. */

SMI_API smi_status smi_barrier(smi_comm *comm);
SMI_API smi_status smi_bcast(smi_comm *comm, int root, smi_type type, void *items, size_t n);
SMI_API smi_status smi_reduce(smi_comm *comm, int root, smi_type type, smi_op op, const void *in,
                              void *out, size_t n);
SMI_API smi_status smi_allreduce(smi_comm *comm, smi_type type, smi_op op, const void *in,
                                 void *out, size_t n);
SMI_API smi_status smi_scatter(smi_comm *comm, int root, smi_type type, const void *in, void *out,
                               size_t n);
SMI_API smi_status smi_gather(smi_comm *comm, int root, smi_type type, const void *in, void *out,
                              size_t n);
SMI_API smi_status smi_allgather(smi_comm *comm, smi_type type, const void *in, void *out,
                                 size_t n);
/* Block r of `in` goes to rank r, and block r of `out` comes from it. */
SMI_API smi_status smi_alltoall(smi_comm *comm, smi_type type, const void *in, void *out, size_t n);

SMI_API smi_status smi_barrier_timed(smi_comm *comm, uint64_t timeout_ns);
SMI_API smi_status smi_bcast_timed(smi_comm *comm, int root, smi_type type, void *items, size_t n,
                                   uint64_t timeout_ns);
SMI_API smi_status smi_reduce_timed(smi_comm *comm, int root, smi_type type, smi_op op,
                                    const void *in, void *out, size_t n, uint64_t timeout_ns);
SMI_API smi_status smi_allreduce_timed(smi_comm *comm, smi_type type, smi_op op, const void *in,
                                       void *out, size_t n, uint64_t timeout_ns);
SMI_API smi_status smi_scatter_timed(smi_comm *comm, int root, smi_type type, const void *in,
                                     void *out, size_t n, uint64_t timeout_ns);
SMI_API smi_status smi_gather_timed(smi_comm *comm, int root, smi_type type, const void *in,
                                    void *out, size_t n, uint64_t timeout_ns);
SMI_API smi_status smi_allgather_timed(smi_comm *comm, smi_type type, const void *in, void *out,
                                       size_t n, uint64_t timeout_ns);
SMI_API smi_status smi_alltoall_timed(smi_comm *comm, smi_type type, const void *in, void *out,
                                      size_t n, uint64_t timeout_ns);

/* Sets left[i] to left[i] combined with right[i], where `left` stands for lower ranks than `right`.
 * It need not commute. It may run on any thread, with any n, and must not call SMI. */
typedef void smi_op_fn(void *left, const void *right, size_t n, void *context);

/* Makes an operator for one type, usually a record. It lasts as long as the process. Ranks tell by
 * `name` whether they use the same one. */
SMI_API smi_status smi_op_create(const char *name, smi_type type, smi_op_fn *function,
                                 void *context, smi_op *op);

/* ---- Communicators ----
 * Each has its own ranks and ports. Splitting and duplicating are collectives on whole buffers.
 * Messages and counters name peers by their rank in the world. */

/* The ranks of one color, ordered by key and then by rank. SMI_NO_COLOR gives NULL. */
SMI_API smi_status smi_comm_split(smi_comm *comm, int color, int key, smi_comm **part);
SMI_API smi_status smi_comm_dup(smi_comm *comm, smi_comm **copy);
SMI_API smi_status smi_comm_split_timed(smi_comm *comm, int color, int key, smi_comm **part,
                                        uint64_t timeout_ns);
SMI_API smi_status smi_comm_dup_timed(smi_comm *comm, smi_comm **copy, uint64_t timeout_ns);
/* Not collective, and does not wait. Ends that are open stay usable. NULL is harmless. It frees
 * also when it gives SMI_ERR_MISMATCH, for a disagreement that no collective has reported. */
SMI_API smi_status smi_comm_free(smi_comm *comm);

/* ---- Counters ----
 * One record for each (peer, port, direction) that this rank has used lately. They advance once per
 * window, so they cost the inline push and pop nothing and may lag by a window. */

/* What a stream carries. A collective channel's ends may be streams from a rank to itself. */
enum smi_lane {
    SMI_LANE_CHANNEL,    /* point-to-point channels */
    SMI_LANE_COLLECTIVE, /* collective channels */
    SMI_LANE_RESULT,     /* their results, on the way to this rank's own end */
    SMI_LANE_BUFFERS     /* collectives on whole buffers, which have no port */
};

typedef struct smi_stats {
    int32_t peer; /* in the world, or SMI_ANY_SOURCE */
    int32_t port;
    uint8_t sending;
    uint8_t open;
    uint8_t waiting;       /* a thread sleeps on this end */
    uint8_t lane;          /* an enum smi_lane */
    uint32_t communicator; /* 0 for the world; otherwise the same at both ends of a channel */
    smi_type type;         /* of the latest channel */
    uint64_t count;
    uint64_t channels;     /* opened so far */
    uint64_t bytes;        /* of items, over all those channels */
    uint64_t direct_bytes; /* the part of them that was copied once, past the link */
    uint64_t link_bytes;   /* the size of the link */
    uint64_t position;     /* the sender's minus the receiver's is the link's fill, in bytes */
    char transport[32];    /* the link's, such as "pio/avx512"; empty before there is one */
    char direct_transport[16];
} smi_stats;

/* Fills in up to `max` records of `record_size` (pass sizeof(smi_stats)) bytes, and sets `n` to how
 * many there are. Any thread may call it at any time. */
SMI_API smi_status smi_get_stats(smi_comm *comm, smi_stats *records, size_t record_size, size_t max,
                                 size_t *n);

/* ---- Paths ----
 * With SMI_MONITOR=on, the service thread probes the way to each rank that this one sends to. */

enum smi_path_state {
    SMI_PATH_LEARNING,  /* it has no baseline yet, or no recent measurement */
    SMI_PATH_CLEAR,     /* it is near its baseline */
    SMI_PATH_SLOWED,    /* it is not, but only briefly, or along with most other paths */
    SMI_PATH_CONGESTED, /* it has stood out for several probes */
    SMI_PATH_SILENT     /* its probes are not answered */
};

/* Between two NICs, in the direction of travel. */
typedef struct {
    uint16_t node, link, far_node, far_link;
} smi_cable;

#define SMI_MAX_PATH_CABLES 64

typedef struct smi_path {
    int32_t peer;   /* in the world */
    uint32_t state; /* an enum smi_path_state */
    uint64_t probes, alarms;
    uint64_t round_trip_ns, baseline_ns;
    double score, threshold;
    uint64_t bytes_per_s; /* measured at the latest alarm, or 0 */
    char transport[32];
    /* There and back; none unless all are known. The first `hops` of them lead there. */
    uint32_t cable_count, hops;
    smi_cable cables[SMI_MAX_PATH_CABLES];
} smi_path;

/* As smi_get_stats(). There are none while the monitor is off. */
SMI_API smi_status smi_get_paths(smi_comm *comm, smi_path *records, size_t record_size, size_t max,
                                 size_t *n);

#ifdef __cplusplus
}
#endif

#include <smi/inline.h>

#endif
