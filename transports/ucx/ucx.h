/* Transport ucx: a carrier on UCP, with one endpoint for each peer.
 *
 * Messages are eager active messages, and bulk ones go by rendezvous. Unlike a remote write, that
 * cannot touch a buffer once its endpoint has failed. Two kinds go as tagged messages instead,
 * whose tag is the length of the header. For short ones that is UCX's quickest path. And early ones
 * must not start the handshake that active messages need: UCX 1.13 aborts if the sender dies in the
 * middle of it, before the receiver's own endpoint is connected.
 *
 * Short messages come in one step, so all peers' can share one receive, the inbox. An early one may
 * take several, between which its sender can stall, so each gets a receive of its own. */
#ifndef SMI_UCX_UCX_H
#define SMI_UCX_UCX_H

#include "ucx/errand.h"

#define MESSAGE_ID 0
#define MOVABLE_ID 1    /* for a bulk message that both sides pass through the datatype of bulk.h */
#define EARLY_TAG 0x100 /* added to the tag of a message that may take several steps */

smi_status ucx_listen(void *state, const struct smi_carrier_events *events, const void **address,
                      size_t *bytes, int *descriptor);
bool ucx_progress(void *state);

#endif
