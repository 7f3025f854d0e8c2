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
/* Sends a datagram to the rank's service thread. Returns false if there was no room for it. */
bool bell_send(const struct board *board, int socket, int rank, const void *message, size_t bytes);

/* Sleeps unless the bell has rung since `rings` was read from the slot. */
void bell_sleep(struct board_slot *slot, uint32_t rings, uint32_t mask, uint64_t deadline_ns);
void bell_wake_sleepers(struct board_slot *slot, uint32_t mask); /* safe in a signal handler */

/* Takes the tickets that were rung, and calls `visit` with each. */
void bell_take(struct board_slot *slot, void (*visit)(void *context, uint32_t ticket),
               void *context);

#endif
