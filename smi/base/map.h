/* An intrusive hash table with 64-bit keys. A zeroed one is empty. */
#ifndef SMI_BASE_MAP_H
#define SMI_BASE_MAP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct map_node {
    struct map_node *next;
    uint64_t key;
};

struct map {
    struct map_node **buckets;
    size_t bucket_count, count;
};

static inline uint32_t map_hash(uint64_t key)
{
    return (uint32_t)(((key ^ key >> 29) * UINT64_C(0x9e3779b97f4a7c15)) >> 32);
}

struct map_node *map_find(const struct map *map, uint64_t key);
/* Returns false without memory for the first buckets. */
bool map_insert(struct map *map, struct map_node *node);
bool map_prepare(struct map *map); /* makes those, after which no insert fails */
void map_remove(struct map *map, struct map_node *node);
void map_destroy(struct map *map); /* but not its nodes */

#endif
