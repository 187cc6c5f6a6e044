// Unpacks a table's runs of shards. Rows and columns are BigInts, as a double may not hold them.

const bigPair = (pair) => pair.map(BigInt);

function shardsOf(table) {
  const shards = [];
  for (const [count, succession, rank, stride, firstOffsets, sizes] of table.runs) {
    for (let i = 0; i < count; i++) {
      const number = shards.length;
      const offsets = bigPair(firstOffsets);
      if (succession === 0 || succession === 1) offsets[succession] += BigInt(i) * BigInt(sizes[succession]);
      const zch = table.zch && BigInt(table.zch[number]);
      shards.push({ number, rank: rank + i * stride, offsets, sizes: bigPair(sizes), zch });
    }
  }
  return shards;
}

const extentOf = (shard, axis) => [shard.offsets[axis], shard.offsets[axis] + shard.sizes[axis]];
const isEmpty = (shard) => shard.sizes[0] <= 0n || shard.sizes[1] <= 0n;

/** The ranks of the other sharding groups that hold what `rank` does. */
function replicasOf(world, table, rank) {
  if (!world.groups || table.type === 'data_parallel' || table.pool_period) return [];
  world.positions ??= new Map(world.groups[0].map((member, position) => [member, position]));
  const position = world.positions.get(rank);
  return position === undefined ? [] : world.groups.slice(1).map((group) => group[position]);
}

/** By rank, how many of the table's values it holds, and whether they are a replica. */
function holdingsOf(world, table) {
  const holdings = new Map();
  const hold = (rank, values, isReplica) =>
    holdings.set(rank, { values: (holdings.get(rank)?.values ?? 0) + values, isReplica });
  for (const [count, , first, stride, , sizes] of table.runs) {
    const values = Math.max(0, Number(sizes[0]) * Number(sizes[1]));
    for (let i = 0, rank = first; i < count; i++, rank += stride) {
      hold(rank, values, table.type === 'data_parallel' ? rank > 0 : rank >= table.pool_period);
      for (const replica of replicasOf(world, table, rank)) hold(replica, values, true);
    }
  }
  return holdings;
}

/** [first, end, key] for each stretch of ranks that have one key other than undefined. */
function rankStretches(size, keyOf) {
  const stretches = [];
  for (let rank = 0; rank < size; rank++) {
    const key = keyOf(rank);
    const last = stretches.at(-1);
    if (last?.[1] === rank && last[2] === key) last[1]++;
    else if (key !== undefined) stretches.push([rank, rank + 1, key]);
  }
  return stretches;
}
