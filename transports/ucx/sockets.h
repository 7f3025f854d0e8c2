/* UCX's sockets: making them in spite of a shortage, and knowing which worker has which. */
#ifndef SMI_UCX_SOCKETS_H
#define SMI_UCX_SOCKETS_H

#include "ucx/hooks.h"

#include <stdbool.h>
#include <stdint.h>

#define SPARE_SOCKETS 6 /* enough for the lanes of one endpoint */

/* A worker's. UCX does not recover if it fails to make a socket halfway through connecting an
 * endpoint, so it then gets a spare. Those are sockets already, because another thread could take a
 * descriptor that was freed for the purpose. */
struct sockets {
    uint32_t owner; /* names the worker; not 0 */
    int spares[SPARE_SOCKETS];
    unsigned spare_count;
    int lent; /* a spare that UCX has not connected, and so can give back; or -1 */
};

extern const struct hook socket_hooks[];

void sockets_init(struct sockets *sockets);
void sockets_claim(struct sockets *sockets, int socket); /* which is about to connect or listen */
/* Makes the spares that are missing. Gives whether all are there. */
bool sockets_restock(struct sockets *sockets);
/* The same, and whether the process could have a connection each way without them. */
bool sockets_suffice(struct sockets *sockets);
/* Closes the spares, and all else that is the worker's. Safe in a forked child. */
void sockets_close(struct sockets *sockets);

/* When an endpoint is closed by force, UCX drops the rest of a half-sent message but keeps its TCP
 * connection open. If the peer then comes back, one side reads garbage and crashes. UCX does not
 * say which sockets are whose, so this shuts all that have had bytes to send, and got nowhere, for
 * so long. */
void sockets_shut_stuck(const struct sockets *sockets, uint64_t stuck_ns);

#endif
