// The picture of where a finding happened.

const TENSOR_UNITS = { zch_slots: 'slot', buckets: 'bucket' };
const MOST_RANK_CELLS = 16;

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

/** For shards that tile their tensor, and are wrong in what they leave out. */
function unlistedRanks(world, view) {
  const group = world.groups?.find((ranks) => ranks.includes(view.rank)) ?? [...Array(world.size).keys()];
  const listed = new Set(shardsOf(view).map(({ rank }) => rank));
  const unlisted = group.filter((rank) => !listed.has(rank));
  return unlisted.length > 0 && callout('100%', `it lists no shard for ${ranksNamed(unlisted)}`);
}

/** The tensor that the message names, as each of the finding's ranks published it. */
function layoutPlace(world, { views, message }) {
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
      shardPicture(view, { unit, remarks, scale }),
      isRight && remarks.size + view.flaws.length === 0 && own.length === 1 && unlistedRanks(world, view));
  });
}

/** A cell for each rank; or for many, one for each stretch of them. */
function rankCells(kind, ranks, isMarked) {
  const members = new Set(ranks);
  const keyOf = (rank) => (ranks.length <= MOST_RANK_CELLS || isMarked(rank) ? rank : -1);
  const stretches = rankStretches(greatest(ranks) + 1, (rank) => (members.has(rank) ? keyOf(rank) : undefined));
  const cell = ([first, end, key]) => el(`span.rank-cell.${kind}`, { class: { marked: kind === 'absent' || isMarked(first) }, style: { '--hue': hueOf(Math.max(key, 0)) } },
    end - first > 1 ? `${first}–${end - 1}` : first);
  const left = sum(stretches.slice(MOST_RANK_CELLS).map(([first, end]) => end - first));
  return el('span.rank-cells', stretches.slice(0, MOST_RANK_CELLS).map(cell), left > 0 && `and ${commas(left)} more`);
}

function stallPlace({ label, step, waiting, absent }, finding) {
  const side = (caption, ...children) => el('div', el('small', caption), children);
  const disagrees = (rank) => finding.check === 'collective-match' && finding.ranks.includes(rank);
  return el('div.stall',
    side(waiting.length === 1 ? 'this rank waits' : 'these ranks wait', rankCells('waits', waiting, disagrees)),
    el('div.stall-arrow', el('small', 'in'), el('span', `"${label}"${inStep(step)}`)),
    absent.length > 0
      ? side(absent.length === 1 ? 'for this one, which never comes' : 'for these, which never come', rankCells('absent', absent, () => false))
      : side('which cannot go on', el('b.wrong-text', `✗ ${ranksNamed(finding.ranks)} disagree`)));
}

/** The timeline around some spans of one rank. */
function workPlace(world, spans) {
  const begin = least(spans.map((span) => span.begin));
  const end = greatest(spans.map((span) => span.end));
  const margin = Math.max((end - begin) / 6, 4000);
  return timelineChart(world, [spans[0].rank], [Math.max(0, begin - margin), end + margin]);
}

function stepPlace(world, { step, ranks }) {
  if (!world.timeline || step < 0) return null;
  const spans = spansOf(world.timeline).filter((span) => span.step === step && span.rank === (ranks[0] ?? 0));
  return spans.length > 0 ? workPlace(world, spans) : null;
}

const WORK_CHECKS = ['happens-before', 'device-placement', 'no-deadlock', 'rank-error', 'shape-invariants'];

function placeOf(world, finding) {
  const layouts = finding.views ? layoutPlace(world, finding) : [];
  if (layouts.length > 0) return layouts;
  const blamed = blamedSpans(world);
  if (WORK_CHECKS.includes(finding.check) && !finding.table && finding.ranks.includes(blamed[0]?.rank)) return workPlace(world, blamed);
  const stalls = COLLECTIVE_CHECKS.includes(finding.check) ? stallsOf(world) : [];
  if (stalls.length > 0) return stalls.map((stall) => stallPlace(stall, finding));
  const table = world.tables?.find(({ name }) => name === finding.table);
  const picture = table?.runs.length > 0 && tablePicture(world, table, [finding]);
  return picture && picture.querySelector('.marked') ? picture : (stepPlace(world, finding) ?? picture);
}
