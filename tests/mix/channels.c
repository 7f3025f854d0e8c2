/* The two sides of a channel, each moved by a random mix of calls. */
#include "mix.h"

#define PORTS 3

struct channel invent_channel(uint64_t *random, bool to_self, struct fate *fate)
{
    static const size_t sizes[] = {1, 2, 4, 8, 8, 8, 12, 16, 40, 64, 1001, 9000};
    struct channel channel = {.source = (int)random_below(random, (uint64_t)ranks),
                              .port = (int)random_below(random, PORTS),
                              .size = sizes[random_below(random, COUNT_OF(sizes))],
                              .seed = *random,
                              .fate = fate};
    channel.dest =
        (channel.source + !to_self + (int)random_below(random, (uint64_t)ranks - !to_self)) % ranks;
    uint64_t bytes = random_below(random, UINT64_C(4) << random_below(random, 20));
    channel.pushed = channel.popped = bytes / channel.size + random_below(random, 2);
    uint64_t ending = random_below(random, 12);
    channel.ending = ending > MISMATCHED ? CLEAN : (enum ending)ending;
    channel.sent_whole = channel.ending != ABORTED && random_below(random, 3) == 0;
    channel.received_whole = channel.ending != CLOSED_EARLY && random_below(random, 3) == 0;
    channel.has_false_start = channel.sent_whole && channel.received_whole &&
                              channel.ending == CLEAN && random_below(random, 2);
    channel.declared = channel.sent_whole || random_below(random, 3)
                           ? channel.pushed + (channel.ending == ABORTED)
                           : SMI_UNBOUNDED;
    if (channel.ending == CLOSED_EARLY)
        channel.popped = random_below(random, channel.pushed + 1);
    if (channel.ending == MISMATCHED)
        channel.popped = 0;
    return channel;
}

static smi_type type_of(const struct side *side)
{
    return SMI_RECORD(side->channel->size +
                      (!side->sending && side->channel->ending == MISMATCHED));
}

static bool peer_has_exited(const struct side *side)
{
    return record->has_exited &&
           (side->sending ? side->channel->dest : side->channel->source) == weather.leaver;
}

static void expect(const struct side *side, bool holds, smi_status status)
{
    if (!holds)
        FAIL("step %zu, %s, after %llu of %llu accepted: %s (%s)", side->step,
             side->sending ? "sending" : "receiving", (unsigned long long)side->at,
             (unsigned long long)side->channel->fate->accepted, smi_status_name(status),
             smi_last_error());
}

/* ---- The sender ---- */

static smi_status push_some(struct side *side, size_t n, uint64_t *random, size_t *done)
{
    size_t size = side->channel->size;
    unsigned char *next = side->buffer + side->at * size;
    smi_status status = SMI_OK;
    void *room;
    size_t lent;
    switch (random_below(random, 8)) {
    case 0: return smi_push_n(side->tx, next, n, done);
    case 1: return smi_try_push_n(side->tx, next, n, done);
    case 2: return smi_push_n_timed(side->tx, next, n, done, random_timeout(random));
    case 3:
        status = smi_post_send(side->tx, next, n);
        side->posted = !status;
        return status;
    case 4: return smi_flush(side->tx);
    case 5:
        if ((status = smi_reserve_timed(side->tx, n * size > 4096 ? 1 : n, &room, &lent,
                                        random_timeout(random))))
            return status;
        *done = n < lent ? n : lent;
        memcpy(room, next, *done * size);
        return smi_commit(side->tx, *done);
    default:
        while (*done < n && !(status = smi_push_item(side->tx, next + *done * size, size)))
            ++*done;
        return status;
    }
}

/* A refusal may come at any time, and a mismatch may look like a close. */
static void end_sender(struct side *side, smi_status status)
{
    enum ending ending = side->channel->ending;
    bool may_be_refused = ending >= CLOSED_EARLY || weather.shortages;
    expect(side,
           !status || (status == SMI_ERR_CLOSED && may_be_refused) ||
               (status == SMI_ERR_MISMATCH && ending == MISMATCHED) ||
               (status == SMI_ERR_PEER_LOST && peer_has_exited(side)) ||
               (status == SMI_ERR_NO_MEMORY && side->channel->fate->shortage),
           status);
    if (status || ending == ABORTED)
        OK(smi_abort_send(side->tx));
    else if ((status = smi_close_send(side->tx)))
        expect(side, status == SMI_ERR_PEER_LOST && peer_has_exited(side), status);
    side->over = true;
}

/* A false start has the same buffer and length, but other bytes. If it succeeds, it is the message.
 */
static void send_whole(smi_comm *world, struct side *side, bool alone, uint64_t *random)
{
    const struct channel *c = side->channel;
    bool is_false = c->has_false_start && !side->tried;
    uint64_t how = is_false ? 2 : random_below(random, 4);
    smi_status status;
    if (is_false || c->fate->inverted)
        fill(side->buffer, c->pushed * c->size, is_false ? ~c->seed : c->seed, 0);
    c->fate->inverted = is_false;
    side->tried = true;
    if (how == 0)
        status = smi_try_send(world, c->dest, c->port, type_of(side), side->buffer, c->pushed);
    else if (how == 1 && alone)
        status = smi_send(world, c->dest, c->port, type_of(side), side->buffer, c->pushed);
    else
        status = smi_send_timed(world, c->dest, c->port, type_of(side), side->buffer, c->pushed,
                                random_timeout(random));
    if (!status)
        c->fate->accepted = c->pushed;
    if (!later(status))
        end_sender(side, status);
}

/* ---- The receiver ---- */

static smi_status pop_some(struct side *side, size_t n, uint64_t *random, size_t *done)
{
    size_t size = side->channel->size;
    unsigned char *next = side->buffer + side->at * size;
    smi_status status = SMI_OK;
    const void *items;
    size_t lent;
    switch (random_below(random, 8)) {
    case 0: return smi_pop_n(side->rx, next, n, done);
    case 1: return smi_try_pop_n(side->rx, next, n, done);
    case 2: return smi_pop_n_timed(side->rx, next, n, done, random_timeout(random));
    case 3:
        status = smi_post_recv(side->rx, next, n);
        side->posted = !status;
        return status;
    case 4:
        status = smi_probe_timed(side->rx, &(smi_envelope){0}, random_timeout(random));
        side->shown |= !status;
        return status;
    case 5:
        if ((status = smi_peek_timed(side->rx, n * size > 60000 ? 1 : n, &items, &lent,
                                     random_timeout(random))))
            return status;
        *done = n < lent ? n : lent;
        memcpy(next, items, *done * size);
        return smi_consume(side->rx, *done);
    default:
        while (*done < n && !(status = smi_pop_item(side->rx, next + *done * size, size)))
            ++*done;
        return status;
    }
}

/* `status` is what has ended the channel. Whatever that is, no accepted item may be missing. */
static void end_receiver(struct side *side, smi_status status)
{
    static const smi_status endings[] = {
        [CLEAN] = SMI_END, [ABORTED] = SMI_ERR_CLOSED, [MISMATCHED] = SMI_ERR_MISMATCH};
    const struct channel *channel = side->channel;
    const struct fate *fate = channel->fate;
    bool as_scripted = status == endings[channel->ending] && side->at == channel->popped;
    bool cut_short = (status == SMI_ERR_PEER_LOST && peer_has_exited(side)) ||
                     (status == SMI_ERR_CLOSED && fate->shortage);
    expect(side,
           as_scripted || (status == SMI_ERR_NO_MEMORY && fate->shortage) ||
               (cut_short && side->at >= fate->accepted),
           status);
    VERIFY(side->buffer, side->at * channel->size, fate->inverted ? ~channel->seed : channel->seed,
           0);
    /* A close would leave a channel for the next end if this one has only waited in vain. */
    OK(side->at || status ? smi_close_recv(side->rx) : smi_abort_recv(side->rx));
    side->over = true;
}

static void receive_whole(smi_comm *world, struct side *side, bool alone, uint64_t *random)
{
    const struct channel *c = side->channel;
    size_t max = c->ending == MISMATCHED ? 0 : c->pushed + 1;
    smi_envelope got = {NOBODY, 0};
    uint64_t how = random_below(random, 4);
    /* In a shortage smi_recv() can decline a message, and the script could not tell which. */
    bool may_block = alone && !(c->has_false_start && weather.shortages);
    smi_status status =
        how == 0 ? smi_try_recv(world, c->source, c->port, type_of(side), side->buffer, max, &got)
        : how == 1 && may_block
            ? smi_recv(world, c->source, c->port, type_of(side), side->buffer, max, &got)
            : smi_recv_timed(world, c->source, c->port, type_of(side), side->buffer, max, &got,
                             random_timeout(random));
    if (later(status)) {
        CHECK(got.source == NOBODY);
        memset(side->buffer, 0xa5, c->pushed * c->size);
        return;
    }
    if (status == SMI_ERR_CLOSED && strstr(smi_last_error(), "no memory")) {
        c->fate->shortage = true;
        status = SMI_ERR_NO_MEMORY;
    }
    side->at = status == SMI_ERR_MISMATCH ? 0 : got.count;
    end_receiver(side, status ? status : SMI_END);
}

/* ---- Either ---- */

static void open_side(smi_comm *world, struct side *side, uint64_t timeout_ns)
{
    const struct channel *channel = side->channel;
    smi_options options = options_of(channel->seed % 16 ? 0 : 50000 / channel->size, timeout_ns);
    smi_status status = side->sending
                            ? smi_open_send(world, channel->dest, channel->port, type_of(side),
                                            channel->declared, &options, &side->tx)
                            : smi_open_recv(world, channel->source, channel->port, type_of(side),
                                            channel->seed % 2 ? channel->declared : SMI_UNBOUNDED,
                                            &options, &side->rx);
    if (!later(status))
        OK(status);
}

/* A shortage gives posted buffers back, and ends their channel. */
static smi_status wait_for_posts(struct side *side, uint64_t *random, size_t *done)
{
    smi_status status = side->sending ? smi_wait_send_timed(side->tx, done, random_timeout(random))
                                      : smi_wait_recv_timed(side->rx, done, random_timeout(random));
    if (status == SMI_ERR_NO_MEMORY)
        side->channel->fate->shortage = true;
    side->posted = status != SMI_ERR_NO_MEMORY && later(status);
    *done = side->posted ? 0 : *done;
    return status;
}

static void move_some(struct side *side, uint64_t *random)
{
    const struct channel *channel = side->channel;
    uint64_t left = (side->sending ? channel->pushed : channel->popped) - side->at;
    smi_status status = SMI_OK;
    size_t done = 0;
    bool was_posted = side->posted;
    if (side->posted) {
        status = wait_for_posts(side, random, &done);
    }
    else if (left) {
        size_t n = 1 + random_below(random, 1U << random_below(random, 20)) % left;
        status = (side->sending ? push_some : pop_some)(side, n, random, &done);
    }
    else if (!side->sending && channel->ending != CLOSED_EARLY) {
        status = smi_peek(side->rx, 1, &(const void *){0}, &(size_t){0});
        expect(side, status != SMI_OK, status);
    }
    side->at += done;
    if (side->sending)
        channel->fate->accepted = side->at;
    if (was_posted ? side->posted : later(status)) {
        /* An end that has given nothing can be closed and opened again. */
        if (!side->sending && !side->at && !side->shown && !side->posted &&
            status != SMI_ERR_NO_MEMORY && random_below(random, 2)) {
            OK(smi_close_recv(side->rx));
            side->rx = NULL;
        }
    }
    else if (status || !left) {
        (side->sending ? end_sender : end_receiver)(side, status);
    }
}

void side_step(smi_comm *world, struct side *side, bool alone, uint64_t *random)
{
    const struct channel *channel = side->channel;
    size_t bytes = (channel->pushed + 1) * channel->size;
    if (!side->buffer)
        side->buffer = side->sending ? payload(bytes, channel->seed) : poisoned(bytes);
    if (side->sending && channel->sent_whole)
        send_whole(world, side, alone, random);
    else if (!side->sending && channel->received_whole)
        receive_whole(world, side, alone, random);
    else if (!side->tx && !side->rx)
        open_side(world, side, alone ? 0 : MS / 50);
    else
        move_some(side, random);
    if (side->over)
        free(side->buffer);
}
