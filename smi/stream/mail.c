#include "stream/mail.h"

#include "base/error.h"
#include "host/bell.h"
#include "host/region.h"
#include "stream/peers.h"
#include "stream/table.h"

#include <stdio.h>
#include <stdlib.h>

struct arrival {
    struct arrival *next;
    uint64_t handle;
    struct letter letter;
    struct smi_link *link; /* in place of the handle, if it came over the net */
};

static smi_status mail_on_board(struct world *world, int peer, size_t bytes, struct letter *letter,
                                struct smi_link **link)
{
    int place = hub_place(&world->hub, peer);
    uint64_t handle = 0;
    smi_status status = SMI_ERR_UNSUPPORTED;
    for (size_t i = 0; i < world->transports.count && status == SMI_ERR_UNSUPPORTED; i++) {
        struct transport *transport = &world->transports.all[i];
        if (!transport->usable || !transport->table->connect)
            continue;
        snprintf(letter->transport, sizeof letter->transport, "%s", transport->table->name);
        status = transport->table->connect(transport->state, peer, bytes, link, &handle);
    }
    if (!status && (status = region_mail(world->hub.board, place, handle, letter)))
        (*link)->ops->close(*link);
    if (!status)
        bell_ring(world->hub.board, world->hub.socket, place, TICKET_NEWS);
    return status;
}

smi_status mail_link(struct smi_tx *tx, size_t bytes, uint64_t position, struct smi_link **link)
{
    struct world *world = tx->stream.world;
    int peer = tx->stream.end.peer;
    struct letter letter = {.position = position,
                            .source = (uint32_t)world->comm.rank,
                            .context = tx->stream.peer_context,
                            .port = (uint32_t)tx->stream.end.port,
                            .source_in_comm = (uint32_t)tx->own_rank};
    smi_status status = tx->stream.far ? net_open_link(world->hub.net, peer, bytes, &letter, link)
                                       : mail_on_board(world, peer, bytes, &letter, link);
    return status ? fail(status, "no link to rank %d: %s", peer, smi_last_error()) : SMI_OK;
}

/* Turns the chain around. If it fails, it can be resumed. */
static smi_status read_letters(struct world *world)
{
    struct mail *mail = &world->mail;
    uint64_t landmark = 0; /* a damaged chain may be a loop */
    for (uint64_t steps = 1; mail->unread; steps++) {
        struct letter letter;
        if (mail->unread == landmark || region_letter(world->hub.board, mail->unread, &letter) ||
            !letter_is_sound(&letter, world->comm.size) ||
            hub_place(&world->hub, (int)letter.source) < 0)
            return SMI_ERR_CORRUPT;
        if (peer_is_far(world, (int)letter.source))
            return SMI_ERR_UNSUPPORTED;
        struct arrival *arrival = malloc(sizeof *arrival);
        if (!arrival)
            return SMI_ERR_NO_MEMORY;
        *arrival = (struct arrival){mail->arrived, mail->unread, letter, NULL};
        mail->arrived = arrival;
        if ((steps & (steps - 1)) == 0)
            landmark = mail->unread;
        mail->unread = letter.next;
    }
    return SMI_OK;
}

static smi_status deliver(struct world *world)
{
    for (struct arrival *arrival; (arrival = world->mail.arrived);) {
        struct smi_rx *rx;
        smi_status status =
            table_inbound(world, arrival->letter.context, (int)arrival->letter.source,
                          (int)arrival->letter.source_in_comm, (int)arrival->letter.port, &rx);
        if (status)
            return status;
        world->mail.arrived = arrival->next;
        arrival->next = NULL;
        if (LOAD_RELAXED(&rx->arrivals))
            rx->last_arrival->next = arrival;
        else
            STORE_RELAXED(&rx->arrivals, arrival);
        rx->last_arrival = arrival;
        hub_wake(&rx->stream.end);
    }
    return SMI_OK;
}

static smi_status collect_from_net(struct world *world)
{
    smi_status status = SMI_OK;
    while (!status && world->hub.net && net_has_arrivals(world->hub.net)) {
        struct arrival *arrival = calloc(1, sizeof *arrival);
        if (!arrival)
            return SMI_ERR_NO_MEMORY;
        arrival->link = net_take_arrival(world->hub.net, &arrival->letter);
        world->mail.arrived = arrival;
        status = deliver(world);
    }
    return status;
}

void mail_collect(struct hub *hub)
{
    struct world *world = CONTAINER_OF(hub, struct world, hub);
    struct mail *mail = &world->mail;
    if (mail->failure == SMI_ERR_CORRUPT)
        return;
    do {
        mail->failure = read_letters(world);
        if (!mail->failure)
            mail->failure = deliver(world);
        /* [mailed] Pairs with the compare-and-swap in region_mail(). */
    } while (!mail->failure && atomic_load(&hub->slot->mail) &&
             (mail->unread = atomic_exchange(&hub->slot->mail, 0)));
    if (!mail->failure)
        mail->failure = collect_from_net(world);
    /* Any receiver may be the one that waits for it, so each has to try again or learn why not. */
    bool stuck = mail->failure == SMI_ERR_NO_MEMORY;
    if (stuck && !LOAD_RELAXED(&hub->mail_is_stuck))
        LIST_EACH (node, &world->table.all)
            hub_wake(&CONTAINER_OF(node, struct stream, in_table)->end);
    if (stuck != LOAD_RELAXED(&hub->mail_is_stuck))
        STORE_RELAXED(&hub->mail_is_stuck, stuck);
}

smi_status mail_failure(struct world *world)
{
    pthread_mutex_lock(&world->hub.mutex);
    smi_status status = world->mail.failure;
    pthread_mutex_unlock(&world->hub.mutex);
    if (status)
        fail(status, status == SMI_ERR_CORRUPT ? "this rank's list of new links is damaged"
                     : status == SMI_ERR_UNSUPPORTED
                         ? "a rank of this host sends over a transport that this one does not use"
                         : "no memory for a new link");
    return status;
}

static smi_status accept_from_board(struct smi_rx *rx, struct arrival *arrival)
{
    int peer = rx->stream.end.peer;
    struct transport *transport =
        transports_usable(&rx->stream.world->transports, arrival->letter.transport);
    if (!transport || !transport->table->accept)
        return fail(SMI_ERR_UNSUPPORTED, "rank %d sends over %s, which this rank does not use",
                    peer, arrival->letter.transport);
    smi_status status =
        transport->table->accept(transport->state, peer, arrival->handle, &arrival->link);
    if (status)
        arrival->link = NULL;
    return status ? fail(status, "no link from rank %d: %s", peer, smi_last_error()) : SMI_OK;
}

static smi_status adopt_link(struct smi_rx *rx, struct arrival *arrival)
{
    smi_status status = arrival->link ? SMI_OK : accept_from_board(rx, arrival);
    if (!status) {
        stream_set_link(&rx->stream, arrival->link);
        STORE_RELAXED(&rx->stream.position, arrival->letter.position);
    }
    return status;
}

bool mail_accept_collected(struct smi_rx *rx)
{
    struct arrival *arrival = LOAD_RELAXED(&rx->arrivals);
    if (!arrival || adopt_link(rx, arrival))
        return false;
    STORE_RELAXED(&rx->arrivals, arrival->next);
    free(arrival);
    return true;
}

smi_status mail_accept(struct smi_rx *rx, bool thorough)
{
    struct world *world = rx->stream.world;
    if (!thorough && !LOAD_RELAXED(&rx->arrivals) && !LOAD_RELAXED(&world->hub.mail_is_stuck) &&
        !(rx->stream.far ? net_expect_arrival(world->hub.net)
                         : LOAD_RELAXED(&world->hub.slot->mail) != 0))
        return SMI_AGAIN;
    pthread_mutex_lock(&world->hub.mutex);
    mail_collect(&world->hub);
    struct arrival *arrival = LOAD_RELAXED(&rx->arrivals);
    pthread_mutex_unlock(&world->hub.mutex);
    smi_status status = arrival ? SMI_OK : mail_failure(world);
    if (!arrival)
        return status ? status : SMI_AGAIN;
    if ((status = adopt_link(rx, arrival)))
        return status;
    pthread_mutex_lock(&world->hub.mutex);
    STORE_RELAXED(&rx->arrivals, arrival->next);
    pthread_mutex_unlock(&world->hub.mutex);
    free(arrival);
    return SMI_OK;
}

void mail_free(struct arrival *arrivals)
{
    for (struct arrival *next; arrivals; arrivals = next) {
        next = arrivals->next;
        free(arrivals);
    }
}
