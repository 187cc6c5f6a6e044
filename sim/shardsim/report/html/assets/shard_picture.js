// One tensor as a rectangle, with rows from left to right and columns from top to bottom.

const MOST_TILES = 512;
const FLAW_WORDS = { gap: 'gap', overlap: 'overlap', beyond: 'beyond the end' };

/** Shards at one place become one tile with several holders, and a great many become stretches. */
function tilesOf(shards, holdersOf) {
  const byPlace = new Map();
  for (const shard of shards) {
    const key = `${shard.offsets} ${shard.sizes}`;
    if (!byPlace.has(key)) byPlace.set(key, { ...shard, holders: [], numbers: [] });
    const tile = byPlace.get(key);
    tile.holders.push(...holdersOf(shard.rank));
    tile.numbers.push(shard.number);
    tile.hasCopies = tile.holders.length > 1 && !isEmpty(tile);
  }
  const stride = Math.ceil(byPlace.size / MOST_TILES);
  const tiles = [];
  for (const tile of byPlace.values()) {
    const last = tiles.at(-1);
    const follows = last?.numbers.length < stride && last.offsets[1] === tile.offsets[1] &&
      last.sizes[1] === tile.sizes[1] && extentOf(last, 0)[1] === tile.offsets[0];
    if (!follows) {
      tiles.push(tile);
      continue;
    }
    Object.assign(last, { sizes: [last.sizes[0] + tile.sizes[0], last.sizes[1]], zch: undefined });
    last.holders.push(...tile.holders);
    last.numbers.push(...tile.numbers);
  }
  return tiles;
}

function slotsOf({ zch, sizes }) {
  if (zch === undefined) return null;
  return `${commas(zch)} ZCH${sizes[0] > zch ? ` + ${commas(sizes[0] - zch)} fallback` : ' slots'}`;
}

function tileElement(tile, box, { unit, isFlat, remarks }) {
  const remark = tile.numbers.map((number) => remarks.get(number)).find(Boolean);
  const size = isFlat ? counted(tile.sizes[0], unit) : shape(tile.sizes);
  const tip = () => [
    `Shard ${ranges(tile.numbers)} on ${ranksNamed(tile.holders)}`,
    isEmpty(tile) ? `empty, at ${unit} ${commas(tile.offsets[0])}` : [size, stretchOf(unit, extentOf(tile, 0))],
    !isFlat && !isEmpty(tile) && stretchOf('column', extentOf(tile, 1)),
    slotsOf(tile),
    remark && `✗ ${remark}`,
  ];
  const style = { ...box(extentOf(tile, 0), extentOf(tile, 1)), '--hue': hueOf(tile.rank) };
  const classes = { marked: remark, hollow: isEmpty(tile), copies: tile.hasCopies };
  return el('div.tile', { style, tip, class: classes, 'data-rank': tile.rank },
    tile.zch < tile.sizes[0] && el('span.fallback', { style: { left: share(tile.zch, tile.sizes[0]) } }),
    el('span.tile-label',
      el('b', remark && '✗ ', el('span.long', ranksNamed(tile.holders), classes.copies && ', a copy each'), el('span.short', tile.rank)),
      el('small', slotsOf(tile) ?? size)));
}

function describeFlaw(flaw, shards, size, unit) {
  const isWhole = (axis, range) => BigInt(range[0]) === 0n && BigInt(range[1]) === size[axis];
  const allColumns = isWhole(1, flaw.columns);
  const place = [
    (allColumns || !isWhole(0, flaw.rows)) && stretchOf(unit, flaw.rows),
    !allColumns && stretchOf('column', flaw.columns),
  ].filter(Boolean).join(', ');
  const holders = flaw.kind === 'overlap' ? `, on ${ranksNamed(flaw.shards.map((i) => shards[i].rank))}` : '';
  return `${FLAW_WORDS[flaw.kind]}: ${place}${holders}`;
}

/** A label under the picture, with a line up to `at`, which is a share of the width. */
function callout(at, text) {
  const side = parseFloat(at) > 55 ? 'before' : 'after';
  const style = side === 'before' ? { 'margin-right': `calc(100% - ${at})` } : { 'margin-left': at };
  return el(`div.callout.${side}`, { style }, `✗ ${text}`);
}

function rowAxis(tiles, height, unit) {
  const edges = distinct([0n, ...tiles.map((tile) => tile.offsets[0]), height]).sort((a, b) => Number(a - b));
  const room = 0.05 + 0.014 * commas(height).length;
  let last = -1;
  const ticks = edges.filter((edge) => {
    const at = Number(edge) / Number(height);
    const fits = edge === height || edge === 0n || (at - last >= room && at <= 1 - room);
    if (fits) last = at;
    return fits;
  });
  return el('div.axis', { 'aria-hidden': true }, ticks.map((edge) =>
    el('span', { style: { left: share(edge, height) } }, edge === 0n ? `${unit} 0` : commas(edge))));
}

/**
 * `remarks` marks shards, by number. A pin is {at: [row, column], text}. `scale` is the rows that
 * the width stands for, where several pictures are compared.
 */
function shardPicture(tensor, { unit = 'row', holdersOf = (rank) => [rank], remarks = new Map(), pins = [], scale = 0n }) {
  const shards = shardsOf(tensor);
  const tiles = tilesOf(shards, holdersOf);
  const ends = [0, 1].map((axis) => greatest([1n, ...tiles.map((tile) => extentOf(tile, axis)[1])]));
  const size = tensor.size ? bigPair(tensor.size) : ends;
  const frame = [greatest([size[0], ends[0], scale]), greatest([size[1], ends[1]])];
  const box = (rows, columns) => ({
    left: share(rows[0], frame[0]),
    width: share(BigInt(rows[1]) - BigInt(rows[0]), frame[0]),
    top: share(columns[0], frame[1]),
    height: share(BigInt(columns[1]) - BigInt(columns[0]), frame[1]),
  });
  const middle = ([begin, end]) => share((Number(begin) + Number(end)) / 2, frame[0]);
  const cell = (at) => [BigInt(at), BigInt(at) + 1n];
  const flaws = (tensor.flaws ?? []).map((flaw) => ({ ...flaw, text: describeFlaw(flaw, shards, size, unit) }));
  const blocks = distinct([...tiles.map((tile) => tile.offsets[1]), ...flaws.map((flaw) => BigInt(flaw.columns[0]))]);
  const options = { unit, isFlat: frame[1] === 1n, remarks };
  const area = drawing('div.tiles', `Shards of ${tensor.name}`,
    tiles.map((tile) => tileElement(tile, box, options)),
    flaws.map((flaw) => el(`div.flaw.marked.${flaw.kind}`, { style: box(flaw.rows, flaw.columns), tip: () => [flaw.text] })),
    pins.map(({ at, text }) => el('div.pin.marked', {
      style: { left: middle(cell(at[0])), top: share(Number(at[1]) + 0.5, frame[1]) }, tip: () => [text],
    })));
  area.style.height = `${Math.min(Math.max(54, 38 * blocks.length), 228)}px`;
  const remarked = tiles.filter((tile) => remarks.has(tile.number)).slice(0, flaws.length ? 0 : 2);
  return el('figure.picture',
    el('div.column-axis', { 'aria-hidden': true, style: { height: area.style.height } },
      !options.isFlat && [el('span', 'col 0'), el('span', commas(frame[1]))]),
    el('div', rowAxis(tiles, frame[0], unit), area,
      flaws.map((flaw) => callout(middle(flaw.rows), flaw.text)),
      pins.map(({ at, text }) => callout(middle(cell(at[0])), text)),
      pins.length === 0 && remarked.map((tile) => callout(middle(extentOf(tile, 0)), remarks.get(tile.number)))));
}

const STATE_TENSORS = ['weight', 'momentum1', 'exp_avg_sq'];

/** A table's weights, with the place of each finding: its element, or else its ranks' shards. */
function tablePicture(world, table, findings) {
  const holdersOf = (rank) => [rank, ...replicasOf(world, table, rank)];
  const remarks = new Map();
  const pins = [];
  // A finding about published views names who published them, whose own shard may be sound.
  for (const { element, ranks, check } of findings.filter(({ views }) => !views)) {
    if (STATE_TENSORS.includes(element?.tensor)) {
      pins.push({ at: element.at, text: `${element.tensor} at row ${commas(element.at[0])}, column ${commas(element.at[1])}` });
    } else if (!table.flaws?.length) {
      for (const shard of shardsOf(table)) {
        const named = holdersOf(shard.rank).filter((rank) => ranks.includes(rank));
        if (named.length > 0) remarks.set(shard.number, `${check} fails on ${ranksNamed(named)}`);
      }
    }
  }
  return shardPicture(table, { holdersOf, remarks, pins });
}
