/* Waking a rank of this host. */
#ifndef SMI_HOST_BELL_H
#define SMI_HOST_BELL_H

#include "host/board.h"

/* A thread that waits on one end sleeps through most rings for others. */
static inline uint32_t ticket_mask(uint32_t ticket)
{
    return ticket == TICKET_NEWS ? FUTEX_EVERYONE : 1U << ticket % 32;
}

/* `socket` is any datagram socket, or -1. */
void bell_ring(const struct board *board, int socket, int rank, uint32_t ticket);
void bell_kick_service(const struct board *board, int socket, int rank);

/* A note is a datagram for a rank's service thread. It needs no link and no memory, and may be
 * lost.
 */
#define MAX_NOTE_BYTES 3072

struct note {
    uint64_t token; /* the board's, since any process can send to the socket */
    int32_t source; /* in the world */
    uint32_t bytes;
    _Alignas(8) unsigned char body[MAX_NOTE_BYTES];
};

void bell_send_note(const struct board *board, int socket, int rank, int source, const void *body,
                    size_t bytes);

/* Sleeps unless the bell has rung since `rings` was read from the slot. */
void bell_sleep(struct board_slot *slot, uint32_t rings, uint32_t mask, uint64_t deadline_ns);
void bell_wake_sleepers(struct board_slot *slot, uint32_t mask); /* safe in a signal handler */

/* Takes the tickets that were rung, and calls `visit` with each. */
void bell_take(struct board_slot *slot, void (*visit)(void *context, uint32_t ticket),
               void *context);

#endif
