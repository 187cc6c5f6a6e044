// The picture of where a finding happened.

const TENSOR_UNITS = { zch_slots: 'slot', buckets: 'bucket' };
const MOST_RANK_CELLS = 256;

const samePair = (a, b) => `${a}` === `${b}`;

/** What is wrong with each of a view's shards, by number. */
function shardRemarks(view, peer, named) {
  const remarks = new Map();
  const shards = shardsOf(view);
  const theirs = peer ? shardsOf(peer) : [];
  if (named < shards.length) remarks.set(named, `shard ${named}, ${isEmpty(shards[named]) ? 'empty, ' : ''}on rank ${shards[named].rank}`);
  theirs.slice(0, shards.length).forEach(({ offsets, sizes }, number) => {
    if (samePair(offsets, shards[number].offsets) && samePair(sizes, shards[number].sizes)) return;
    remarks.set(number, `rank ${peer.rank} has shard ${number} as ${shape(sizes)}`);
  });
  for (const [number, sizes] of view.held) {
    if (shards[number] && !samePair(sizes, shards[number].sizes)) remarks.set(number, `its storage is ${shape(sizes)}`);
  }
  return remarks;
}

/** The tensor that the message names, as each of the finding's ranks published it. */
function layoutPlace({ views, message }) {
  const told = message.replace(/^table "(?:[^"\\]|\\.)*"/, '');
  const own = views.filter(({ name }) => told.includes(`"${name}"`));
  const named = Number(/shard (\d+)/.exec(told)?.[1]);
  const scale = greatest([0n, ...own.flatMap((view) => shardsOf(view).map((shard) => extentOf(shard, 0)[1]))]);
  // Where one rank is plainly wrong, every shard may differ from the other's, which says no more.
  const hasCulprit = own.some((view) => view.flaws.length > 0);
  return own.map((view) => {
    const unit = TENSOR_UNITS[view.name] ?? 'row';
    const sizeOf = (size) => (unit === 'row' ? shape(size) : counted(size[0], unit));
    const isRight = samePair(view.published_size, view.size);
    const remarks = shardRemarks(view, hasCulprit ? null : own.find((other) => other !== view), named);
    return el('div.view',
      el('p', el('b', `Rank ${view.rank}`), ' publishes ', el('code', view.name), ' as ',
        isRight ? sizeOf(view.size) : [el('b.wrong-text', `✗ ${sizeOf(view.published_size)}`), `; the config gives ${sizeOf(view.size)}`]),
      shardPicture(view, { unit, remarks, scale }));
  });
}

function stallPlace({ label, step, waiting, absent }, finding) {
  const cells = (kind, ranks, isMarked) => el('span.rank-cells',
    ranks.slice(0, MOST_RANK_CELLS).map((rank) => el(`span.rank-cell.${kind}`, { class: { marked: isMarked(rank) }, style: { '--hue': hueOf(rank) } }, rank)),
    ranks.length > MOST_RANK_CELLS && `and ${commas(ranks.length - MOST_RANK_CELLS)} more`);
  const side = (caption, ...children) => el('div', el('small', caption), children);
  const disagrees = (rank) => finding.check === 'collective-match' && finding.ranks.includes(rank);
  return el('div.stall',
    side(waiting.length === 1 ? 'this rank waits' : 'these ranks wait', cells('waits', waiting, disagrees)),
    el('div.stall-arrow', el('small', 'in'), el('span', `"${label}"${inStep(step)}`)),
    absent.length > 0
      ? side(absent.length === 1 ? 'for this one, which never comes' : 'for these, which never come', cells('absent', absent, () => true))
      : side('which cannot go on', el('b.wrong-text', `✗ ${ranksNamed(finding.ranks)} disagree`)));
}

function workPlace(world, blamed) {
  const begin = least(blamed.map((span) => span.begin));
  const end = greatest(blamed.map((span) => span.end));
  const margin = Math.max((end - begin) / 6, 4000);
  return timelineChart(world, [blamed[0].rank], [Math.max(0, begin - margin), end + margin]);
}

const RUNTIME_CHECKS = ['happens-before', 'device-placement', 'no-deadlock', 'collective-match', 'shape-invariants'];

function placeOf(world, finding) {
  const layouts = finding.views ? layoutPlace(finding) : [];
  if (layouts.length > 0) return layouts;
  const blamed = blamedSpans(world);
  if (RUNTIME_CHECKS.includes(finding.check) && !finding.table && finding.ranks.includes(blamed[0]?.rank)) return workPlace(world, blamed);
  const stalls = ['no-deadlock', 'collective-match'].includes(finding.check) ? stallsOf(world) : [];
  if (stalls.length > 0) return stalls.map((stall) => stallPlace(stall, finding));
  const table = world.tables?.find(({ name }) => name === finding.table);
  return table?.runs.length > 0 && tablePicture(world, table, [finding]);
}
