/* Putting messages into the transmit queues. One that finds no room waits on its line, and the
 * lines take turns. */
#include "nic/driver.h"

_Static_assert(SMI_CARRIER_HEADER_BYTES <= SMI_NIC_INLINE_BYTES - sizeof(uint64_t),
               "a descriptor has room for any header");

enum outcome { NO_ROOM, COPIED, LENT };

static struct queue *queue_of(struct nic *nic, unsigned flow)
{
    return nic->by_flow[flow & nic->queue_mask];
}

void take_credits(struct nic *nic, struct queue *queue)
{
    uint64_t limit = nic->status->credits[queue - nic->queues] + nic->cell_mask + 1;
    load_fence();
    if (limit - queue->written <= nic->cell_mask + 1) /* else the device is at fault */
        queue->limit = limit;
}

/* Gives where the packet's head goes, or NULL. */
static unsigned char *reserve(struct nic *nic, struct queue *queue, size_t cells)
{
    if (queue->limit - queue->written < cells)
        take_credits(nic, queue);
    if (queue->limit - queue->written < cells)
        return NULL;
    unsigned char *head = queue->cells + (queue->written & nic->cell_mask) * SMI_NIC_CELL_BYTES;
    queue->written += cells;
    return head;
}

static enum outcome put_descriptor(struct smi_line *line, const struct message *message)
{
    struct nic *nic = line->nic;
    struct queue *queue = queue_of(nic, message->flow);
    size_t slot = queue->issued % DESCRIPTORS;
    unsigned char *head =
        queue->issued - queue->completed < DESCRIPTORS ? reserve(nic, queue, 1) : NULL;
    if (!head)
        return NO_ROOM;
    const unsigned char *body = message->payload;
    bool lent = (uintptr_t)body - (uintptr_t)nic->pool < nic->pool_chunks * POOL_CHUNK_BYTES;
    if (!lent)
        body = memcpy(queue->bounce + slot * SMI_NIC_MAX_BODY_BYTES, body, message->bytes);
    uint64_t offset = (uint64_t)(body - nic->bus.memory.base);
    queue->descriptors[slot].end = queue->written;
    queue->descriptors[slot].cookie = lent ? message->cookie : NULL;
    queue->issued++;
    nic->outstanding++;
    store_fence();
    nic->head(head,
              head_word(line, message->flow, message->header_bytes) |
                  smi_nic_pack(
                      (struct smi_nic_header){(uint32_t)message->bytes, SMI_NIC_DMA, 0, 0, 0, 0}),
              message->header, sizeof message->header, &offset, sizeof offset);
    return lent ? LENT : COPIED;
}

static enum outcome put_cells(struct smi_line *line, const struct message *message, size_t body)
{
    struct nic *nic = line->nic;
    size_t rest = message->bytes - body;
    unsigned char *head = reserve(nic, queue_of(nic, message->flow), smi_nic_cells((uint32_t)body));
    if (!head)
        return NO_ROOM;
    if (body)
        nic->kernel->body(head + SMI_NIC_CELL_BYTES, message->payload, body);
    nic->head(head,
              head_word(line, message->flow, message->header_bytes | rest << TAG_PAYLOAD_SHIFT) |
                  body,
              message->header, message->header_bytes, message->payload, rest);
    return COPIED;
}

static enum outcome put(struct smi_line *line, const struct message *message)
{
    size_t body =
        message->header_bytes + message->bytes > SMI_NIC_INLINE_BYTES ? message->bytes : 0;
    size_t cells = smi_nic_cells((uint32_t)body);
    enum outcome outcome = line->window < cells                   ? NO_ROOM
                           : body && body >= line->nic->dma_bytes ? put_descriptor(line, message)
                                                                  : put_cells(line, message, body);
    line->window -= outcome == NO_ROOM ? 0 : cells;
    return outcome;
}

void line_make_due(struct smi_line *line)
{
    struct nic *nic = line->nic;
    if (line->due)
        return;
    line->due = true;
    line->next_due = NULL;
    *(nic->first_due ? &nic->last_due->next_due : &nic->first_due) = line;
    nic->last_due = line;
}

__attribute__((noinline)) static bool send_or_keep(struct smi_line *line, const void *header,
                                                   const void *payload, size_t bytes, void *cookie,
                                                   struct smi_sending how)
{
    const struct smi_carrier_events *events = line->nic->events;
    struct message message = {NULL, payload, bytes, how.header_bytes, how.flow, cookie, {0}};
    memcpy(message.header, header, how.header_bytes);
    enum outcome outcome = line->first ? NO_ROOM : put(line, &message);
    if (outcome != NO_ROOM)
        return outcome == COPIED;
    struct message *kept = line->nic->bus.host->reserve_malloc(sizeof *kept);
    if (!kept) {
        events->broken(events->context, line->peer, "out of memory");
        return true;
    }
    *kept = message;
    *(line->first ? &line->last->next : &line->first) = kept;
    line->last = kept;
    line_make_due(line);
    return false;
}

bool nic_send(struct smi_line *line, const void *header, const void *payload, size_t bytes,
              void *cookie, struct smi_sending how)
{
    size_t header_bytes = how.header_bytes;
    struct nic *nic = line->nic;
    struct queue *queue = queue_of(nic, how.flow);
    if (header_bytes + bytes > SMI_NIC_INLINE_BYTES || line->first || !line->window ||
        queue->written == queue->limit)
        return send_or_keep(line, header, payload, bytes, cookie, how);
    line->window--;
    nic->head(queue->cells + (queue->written++ & nic->cell_mask) * SMI_NIC_CELL_BYTES,
              head_word(line, how.flow, header_bytes | bytes << TAG_PAYLOAD_SHIFT), header,
              header_bytes, payload, bytes);
    return true;
}

/* ---- The driver's own packets, which take whichever queue has room ---- */

/* Word 0 of the head is the header, and `count` more follow it. */
static bool put_words(struct nic *nic, const uint64_t *words, size_t count)
{
    unsigned char *head = NULL;
    for (unsigned queue = 0; !head && queue <= nic->queue_mask; queue++)
        head = reserve(nic, nic->by_flow[queue], 1);
    if (head)
        nic->head(head, *words, words + 1, count * sizeof *words, NULL, 0);
    return head;
}

static void put_probe(struct smi_line *line, unsigned flow, uint64_t wanted)
{
    uint64_t words[] = {head_word(line, flow, 0) | (uint64_t)SMI_NIC_PROBE << SMI_NIC_KIND,
                        line->nic->address.session, [SMI_NIC_PROBE_WANTED_WORD] = wanted};
    put_words(line->nic, words, SMI_NIC_PROBE_WANTED_WORD);
}

/* Successive ones take successive flows, and so try every one of parallel cables. */
void send_probe(struct smi_line *line)
{
    put_probe(line, line->probes++, 0);
}

void send_timed_probe(struct smi_line *line, uint32_t flow, uint32_t index)
{
    put_probe(line, flow, (uint64_t)index + 1);
}

static bool put_credit(struct smi_line *line)
{
    report_consumed(line->nic);
    if (!put_words(line->nic, (uint64_t[]){head_word(line, 0, TAG_CREDIT), line->owed}, 1))
        return false;
    line->owed = 0;
    return true;
}

bool send_knock(struct nic *nic, int peer, const void *header, size_t header_bytes)
{
    unsigned char *head = reserve(nic, nic->queues, smi_nic_cells((uint32_t)header_bytes));
    if (head) {
        nic->kernel->body(head + SMI_NIC_CELL_BYTES, header, header_bytes);
        nic->head(head, head_word(&nic->lines[peer], 0, TAG_KNOCK) | header_bytes, header, 0, NULL,
                  0);
    }
    return head;
}

/* ---- Progress ---- */

static void finish_first(struct smi_line *line, bool tell)
{
    struct message *message = line->first;
    void *cookie = message->cookie;
    line->first = message->next;
    line->nic->bus.host->reserve_free(message);
    if (tell && cookie)
        line->nic->events->done(line->nic->events->context, cookie, NULL);
}

void line_drop_messages(struct smi_line *line)
{
    while (line->first)
        finish_first(line, true);
}

/* A line whose window is shut is made due again by the credit that opens it. */
static bool take_turn(struct smi_line *line)
{
    bool moved = line_owes_credit(line) && put_credit(line);
    enum outcome outcome = line->first ? put(line, line->first) : NO_ROOM;
    if (outcome != NO_ROOM)
        finish_first(line, outcome == COPIED);
    if (line_owes_credit(line) ||
        (line->first && (outcome != NO_ROOM || line->window >= SMI_NIC_MAX_PACKET_CELLS)))
        line_make_due(line);
    return moved || outcome != NO_ROOM;
}

/* A line that has sent goes behind those that could not, so that they get the next room. */
static bool serve_lines(struct nic *nic)
{
    struct smi_line *turns = nic->first_due;
    struct smi_line *served = NULL;
    nic->first_due = NULL;
    while (turns) {
        struct smi_line *line = turns;
        turns = line->next_due;
        line->due = false;
        if (take_turn(line))
            served = line;
    }
    /* Rotates the list to start after the last line that sent. */
    if (served && served->due && served->next_due) {
        nic->last_due->next_due = nic->first_due;
        nic->first_due = served->next_due;
        nic->last_due = served;
        served->next_due = NULL;
    }
    return served;
}

static bool complete_descriptors(struct nic *nic, struct queue *queue)
{
    uint64_t before = queue->completed;
    take_credits(nic, queue);
    for (; queue->completed != queue->issued; queue->completed++) {
        size_t slot = queue->completed % DESCRIPTORS;
        if (queue->descriptors[slot].end + nic->cell_mask >= queue->limit && !nic->failure)
            break;
        if (queue->descriptors[slot].cookie)
            nic->events->done(nic->events->context, queue->descriptors[slot].cookie, NULL);
    }
    nic->outstanding -= queue->completed - before;
    return queue->completed != before;
}

bool send_progress(struct nic *nic)
{
    bool busy = false;
    if (!nic->first_due && !nic->outstanding)
        return false;
    for (struct queue *queue = nic->queues; queue <= nic->queues + nic->queue_mask; queue++)
        busy |= complete_descriptors(nic, queue);
    while (nic->first_due && serve_lines(nic))
        busy = true;
    return busy;
}

bool send_waits(const struct nic *nic, uint64_t *credits)
{
    *credits = 0;
    for (const struct queue *queue = nic->queues; queue <= nic->queues + nic->queue_mask; queue++)
        *credits += queue->limit - nic->cell_mask - 1;
    return nic->first_due || nic->outstanding;
}
