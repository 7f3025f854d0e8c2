/* TCP connections that are being made. The kernel gives one up after a failed ARP lookup, an ICMP
 * error or some lost SYNs, and UCX then gives up the endpoint. So each socket is kept out of UCX's
 * epoll set, and tried again, until it is connected or refused. The core decides when a peer has
 * been silent for too long. */
#ifndef SMI_UCX_CONNECT_H
#define SMI_UCX_CONNECT_H

#include "ucx/worker.h"

extern const struct hook connect_hooks[];

/* No event says when this is due, so the worker is not armed while it has attempts. */
void attempts_pursue(struct ucx *ucx);

#endif
