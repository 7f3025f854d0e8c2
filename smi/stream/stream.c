#include "stream/stream.h"

#include "base/error.h"
#include "base/reserve.h"
#include "host/bell.h"
#include "host/life.h"
#include "stream/outbound.h"
#include "stream/peers.h"

#include <stdlib.h>

smi_status stream_locate(const struct stream *stream, smi_status status)
{
    if (stream->end.lane == SMI_LANE_BUFFERS)
        return fail(status, "%s: %s", kind_name(stamp_kind(stream->stamp)), smi_last_error());
    return fail(status, "%sport %d: %s", stream->end.lane ? "collective " : "", stream->end.port,
                smi_last_error());
}

void driver_note_failure(struct driver *driver, stamp_bits stamp, smi_status status)
{
    atomic_store(&driver->excused, max_u64(atomic_load(&driver->excused), stamp_serial(stamp) + 1));
    pthread_mutex_lock(&driver->end.hub->mutex);
    free(driver->why);
    driver->why = strdup(smi_last_error());
    driver->failed_stamp = stamp;
    driver->failure = status;
    driver->unreported |= status == SMI_ERR_NO_MEMORY;
    pthread_mutex_unlock(&driver->end.hub->mutex);
}

/* Only a cause reaches the end from its driver, which knows the whole story. */
static bool driver_explains(const struct stream *stream, smi_status *status)
{
    struct driver *driver = stream->driver;
    pthread_mutex_lock(&stream->end.hub->mutex);
    bool knows = driver->failed_stamp == stream->stamp;
    if (knows && driver->failure == SMI_ERR_NO_MEMORY) {
        *status = SMI_ERR_NO_MEMORY;
        driver->unreported = false;
    }
    if (knows)
        fail(*status, "%s", driver->why ? driver->why : "a collective failed, and memory is short");
    pthread_mutex_unlock(&stream->end.hub->mutex);
    return knows;
}

smi_status stream_fail(struct stream *stream, smi_status status)
{
    if (status <= SMI_AGAIN || stream->failure)
        return status;
    bool can_retry = status == SMI_ERR_NO_MEMORY && !stream->posts.count;
    if (can_retry || !stream->driver || !driver_explains(stream, &status))
        stream_locate(stream, status);
    if (can_retry)
        return status;
    if (stream->driver)
        atomic_store(&stream->driver->excused, stamp_serial(stream->stamp) + 1);
    if (status == SMI_ERR_MISMATCH && stream->end.lane)
        note_mismatch(stream->end.hub, stream->end.lane, stream->end.port, stream->stamp);
    stream->failure = status;
    free(stream->why);
    stream->why = strdup(smi_last_error());
    /* The other ranks of a collective should not have to wait for the close. */
    if (stream->end.lane && stream->end.sending)
        outbound_give_up((struct smi_tx *)stream);
    return status;
}

void stream_explain_failure(const struct stream *stream)
{
    fail(stream->failure, "%s", stream->why ? stream->why : smi_status_name(stream->failure));
}

void stream_post_error(struct stream *stream, uint64_t serial, smi_status status, const char *why)
{
    const struct hub *hub = stream->end.hub;
    struct pending_error *error = reserve_malloc(sizeof *error + strlen(why) + 1);
    if (!error)
        return;
    *error = (struct pending_error){serial, LOAD_RELAXED(&stream->position), status};
    memcpy(error->why, why, strlen(why) + 1);
    reserve_free(atomic_exchange(&stream->pending_error, error));
    bell_ring(hub->board, hub->socket, hub->rank, stream->end.ticket);
}

smi_status stream_take_error(struct stream *stream, struct pending_error *error)
{
    smi_status status = SMI_AGAIN;
    if (!atomic_compare_exchange_strong(&stream->pending_error, &error, NULL))
        return status;
    if (error->serial == stamp_serial(stream->stamp) &&
        error->position == LOAD_RELAXED(&stream->position))
        status = *error->why ? fail(error->status, "%s", error->why)
                             : stream_cut_short(stream, cause_of(error->status));
    STORE_RELAXED(&stream->inquiry_ns, 0);
    reserve_free(error);
    return status;
}

static uint64_t mismatch_word(enum smi_lane lane, int port, stamp_bits stamp)
{
    return stamp_serial(stamp) << 17 | (uint64_t)port << 1 | (lane == SMI_LANE_BUFFERS) |
           UINT64_C(1) << 63;
}

void note_mismatch(struct hub *hub, enum smi_lane lane, int port, stamp_bits stamp)
{
    atomic_store(&hub->slot->last_mismatch, mismatch_word(lane, port, stamp));
}

smi_status stream_peer_lost(const struct stream *stream)
{
    if (stream->end.lane && peer_last_mismatch(stream->world, stream->end.peer) ==
                                mismatch_word(stream->end.lane, stream->end.port, stream->stamp))
        return stream_cut_short(stream, CAUSE_MISMATCH);
    life_note_loss(stream->end.hub->slot, stream->end.peer);
    return fail(SMI_ERR_PEER_LOST, "rank %d %s", stream->end.peer,
                peer_fate(stream->world, stream->end.peer));
}

static smi_status relayed_loss(const struct stream *stream)
{
    const struct hub *hub = stream->end.hub;
    int lost = peer_last_loss(stream->world, stream->end.peer);
    if (lost < 0)
        return fail(SMI_ERR_PEER_LOST, "rank %d reports that a rank was lost", stream->end.peer);
    life_note_loss(hub->slot, lost);
    return fail(SMI_ERR_PEER_LOST, "rank %d %s, as rank %d reports", lost,
                peer_fate(stream->world, lost), stream->end.peer);
}

smi_status stream_cut_short(const struct stream *stream, enum cause cause)
{
    int peer = stream->end.peer;
    smi_type type = LOAD_RELAXED(&stream->type);
    uint64_t count = LOAD_RELAXED(&stream->count);
    if (cause == CAUSE_LOST)
        return relayed_loss(stream);
    if (cause == CAUSE_MISMATCH && stream->end.lane)
        return fail(SMI_ERR_MISMATCH, "rank %d reports that the ranks disagree; this one has %s",
                    peer, describe_collective(stream->stamp, type, count).text);
    if (cause == CAUSE_MISMATCH)
        return fail(SMI_ERR_MISMATCH, "this rank sends %s, which rank %d does not expect",
                    describe_declaration(type, count).text, peer);
    if (stream->end.lane)
        return fail(SMI_ERR_CLOSED, "rank %d, or one beyond it, left the collective early", peer);
    return fail(SMI_ERR_CLOSED, "rank %d closed the channel %s", peer,
                stream->end.sending ? "early" : "before its end");
}

void stream_set_link(struct stream *stream, struct smi_link *link)
{
    if (stream->link)
        stream->link->ops->close(stream->link);
    stream->link = link;
    if (!link)
        return;
    stream->window_bytes = min_u64(link->bytes / 8, stream->tuning->window_bytes) & ~(size_t)63;
    STORE_RELAXED(&stream->link_bytes, link->bytes);
    STORE_RELAXED(&stream->label, link->label);
}

smi_status stream_grow_stage(struct stream *stream, size_t bytes, const void *keep,
                             size_t keep_bytes)
{
    unsigned char *stage = stream->stage;
    if (bytes > stream->stage_bytes) {
        bytes = round_up(max_u64(bytes, stream->stage_bytes + stream->stage_bytes / 2), 64);
        stage = aligned_alloc(64, bytes);
        if (!stage)
            return fail(SMI_ERR_NO_MEMORY, "no memory for a loan of %zu bytes", bytes);
        stream->stage_bytes = bytes;
    }
    if (keep_bytes && keep != stage)
        memmove(stage, keep, keep_bytes);
    if (stage != stream->stage)
        free(stream->stage);
    stream->stage = stage;
    return SMI_OK;
}

void stream_destroy(struct stream *stream)
{
    stream_set_link(stream, NULL);
    free(stream->stage);
    reserve_free(LOAD_RELAXED(&stream->pending_error));
    free(stream->why);
    free(stream->posts.queue);
}
