#include "ucx/bulk.h"

static void *start_pack(void *context, const void *errand, size_t count)
{
    (void)context, (void)count;
    return (void *)(uintptr_t)errand;
}

static void *start_unpack(void *context, void *errand, size_t count)
{
    (void)context, (void)count;
    return errand;
}

static size_t packed_size(void *errand)
{
    return ((struct errand *)errand)->payload_bytes;
}

static size_t pack(void *state, size_t offset, void *to, size_t most)
{
    const struct errand *errand = state;
    size_t bytes = errand->payload_bytes - offset < most ? errand->payload_bytes - offset : most;
    memcpy(to, errand->source + offset, bytes);
    return bytes;
}

static ucs_status_t unpack(void *state, size_t offset, const void *from, size_t bytes)
{
    const struct errand *errand = state;
    if (offset > errand->payload_bytes || bytes > errand->payload_bytes - offset)
        return UCS_ERR_MESSAGE_TRUNCATED;
    if (errand->target)
        memcpy(errand->target + offset, from, bytes);
    return UCS_OK;
}

static void finish(void *errand)
{
    (void)errand;
}

ucs_status_t bulk_create_datatype(ucp_datatype_t *datatype)
{
    static const ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size,
                                             pack,       unpack,       finish};
    return ucp_dt_create_generic(&ops, NULL, datatype);
}

bool ucx_redirect(void *state, void *cookie, const void *from, void *to)
{
    struct ucx *ucx = state;
    for (const struct errand *errand = ucx->errands; errand; errand = errand->next)
        if (errand->cookie == cookie && !errand->movable)
            return false;
    for (struct errand *errand = ucx->errands; errand; errand = errand->next)
        if (errand->cookie == cookie && errand->target)
            errand->target =
                to ? (unsigned char *)to + (errand->target - (const unsigned char *)from) : NULL;
    return true;
}
