#include "stream/any.h"

#include "base/error.h"
#include "base/reserve.h"
#include "host/life.h"
#include "progress/autoflush.h"
#include "progress/task.h"
#include "stream/inbound.h"
#include "stream/mail.h"
#include "stream/peers.h"

/* A message whose send is suspended may never go on, so it counts only once it does. */
static smi_status next_channel(struct smi_rx *in, bool arm)
{
    smi_status status = inbound_header(in, arm);
    if (status || LIKELY(!in->suspended))
        return status;
    status = inbound_items(in, arm);
    if (!status || !in->left)
        return SMI_OK;
    inbound_hold(in);
    return status;
}

/* Also true for a failure other than a lost peer, which the receiver should hear of. */
static bool has_channel(struct member *member, bool arm)
{
    struct end *end = CONTAINER_OF(member, struct end, user);
    struct smi_rx *in = (struct smi_rx *)end;
    end_enter(end);
    in->unattended = true;
    smi_status status = in->discards ? inbound_discard(in, arm) : SMI_OK;
    if (!status)
        status = next_channel(in, arm);
    in->unattended = false;
    if (!status)
        task_end(end); /* from here on, only the gate's owner touches the stream */
    end_leave(end);
    in->gate->probed = status;
    return status != SMI_AGAIN && status != SMI_ERR_PEER_LOST;
}

/* Whether all the communicator's other ranks have gone. One that is still there is proof enough, so
 * they are watched one at a time. In a communicator of one, another thread may yet send. */
static bool all_others_gone(struct smi_rx *gate)
{
    const struct smi_comm *comm = gate->comm;
    while (!gate->last_witness || life_ended(gate->last_witness)) {
        if (gate->witnesses == comm->size - 1)
            return comm->size > 1;
        int next = world_rank_of(comm, (comm->rank + gate->witnesses + 1) % comm->size);
        if (peer_watch(comm->world, next))
            return false;
        /* Finding a far one gone can take a whole timeout, so the more have gone, the further ahead
         * this looks. */
        for (int ahead = 2 * gate->witnesses;
             ahead < 2 * gate->witnesses + 2 && ahead && ahead < comm->size - 1; ahead++)
            peer_watch(comm->world, world_rank_of(comm, (comm->rank + ahead + 1) % comm->size));
        gate->last_witness = peer_life(comm->world, next);
        gate->witnesses++;
        gate->witness = next;
    }
    return false;
}

/* The silence of one rank fails the end only if no other could send. */
static smi_status note_miss(struct smi_rx *gate)
{
    bool is_last = gate->witnesses == gate->comm->size - 1;
    struct pending_error *error = LOAD_ACQUIRE(&gate->stream.pending_error);
    STORE_RELAXED(&gate->awaited, gate->witnesses ? gate->witness : gate->stream.world->comm.rank);
    STORE_RELAXED(&gate->awaits_only_that, is_last);
    smi_status status = UNLIKELY(error) ? stream_take_error(&gate->stream, error) : SMI_AGAIN;
    return status == SMI_ERR_PEER_LOST && !is_last ? SMI_AGAIN : status;
}

smi_status any_source_next(struct smi_rx *gate, bool arm, struct smi_rx **source)
{
    struct world *world = gate->stream.world;
    bool alone = all_others_gone(gate); /* [gone] Read before the last look. */
    if (UNLIKELY(alone) && this_thread.keeper)
        autoflush_publish_own(this_thread.keeper);
    struct member *member = poller_next(&world->hub, &gate->senders, arm || alone, has_channel);
    if (member) {
        *source = (struct smi_rx *)CONTAINER_OF(member, struct end, user);
        STORE_RELAXED(&(*source)->stream.used, true);
        STORE_RELAXED(&gate->awaited, (*source)->stream.end.peer);
        STORE_RELAXED(&gate->awaits_only_that, true);
        if (UNLIKELY(LOAD_RELAXED(&gate->stream.pending_error))) /* this channel disproves it */
            reserve_free(atomic_exchange(&gate->stream.pending_error, NULL));
        return gate->probed;
    }
    smi_status status =
        arm || alone || LOAD_RELAXED(&world->hub.mail_is_stuck) ? mail_failure(world) : SMI_OK;
    if (status)
        return status;
    if (!alone)
        return note_miss(gate);
    int gone = world_rank_of(gate->comm, !gate->comm->rank);
    life_note_loss(world->hub.slot, gone);
    if (gate->comm->size == 2)
        return fail(SMI_ERR_PEER_LOST, "rank %d, the only other one, has gone", gone);
    return fail(SMI_ERR_PEER_LOST, "all %d other ranks have gone", gate->comm->size - 1);
}
