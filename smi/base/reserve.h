/* Memory for packets, which cannot be refused without losing a peer. It comes from the heap, or
 * from a fixed reserve while the heap is exhausted. */
#ifndef SMI_BASE_RESERVE_H
#define SMI_BASE_RESERVE_H

#include <stdbool.h>
#include <stddef.h>

void *reserve_malloc(size_t bytes); /* NULL only if the reserve is used up too */
void reserve_free(void *memory);
bool reserve_is_in_use(void);

#endif
