// The tables of a world: a line for each, which opens into its picture, under a map of them all.

const MOST_TABLES_OPEN = 12;
const TABLES_PER_PAGE = 24;
const SHARE_LEVELS = 4;

const findingsOn = (world, table) => (world.findings ?? []).filter((finding) => finding.table === table.name);

/** Which ranks hold some of the table. */
function rankStrip(world, table) {
  const holdings = holdingsOf(world, table);
  const kindOf = (rank) => {
    const held = holdings.get(rank);
    if (!held) return table.listed_ranks?.includes(rank) ? 'held' : undefined;
    return held.values === 0 ? 'hollow' : held.isReplica ? 'replica' : 'held';
  };
  const stretches = rankStretches(world.size, kindOf);
  const holders = [...(holdings.size > 0 ? holdings.keys() : (table.listed_ranks ?? []))];
  return el('span.strip', { role: 'img', 'aria-label': ranksNamed(holders), tip: () => [ranksNamed(holders)],
    class: { ruled: world.size <= 32 }, style: { '--cells': world.size } },
  stretches.map(([first, end, kind]) =>
    el(`span.${kind}`, { style: { left: share(first, world.size), width: share(end - first, world.size) } })));
}

function shardFigures(world, table) {
  const titles = ['shard>', 'held by', 'first row>', 'rows>', 'first column>', 'columns>', ...(table.zch ? ['ZCH slots>', 'fallback rows>'] : [])];
  return dataTable(titles, shardsOf(table), ({ number, rank, offsets, sizes, zch }) => [
    number, ranksNamed([rank, ...replicasOf(world, table, rank)]),
    ...[offsets[0], sizes[0], offsets[1], sizes[1], ...(table.zch ? [zch, sizes[0] - zch] : [])].map(commas),
  ], 'shard');
}

function tableFacts({ kernel, by_planner: byPlanner, activity, zch }) {
  return [
    kernel && `${kernel} kernel`,
    byPlanner && "the planner's choice",
    activity && `${counted(activity.ids, 'id')} looked up`,
    activity && zch && `${percent(activity.hits / activity.ids)} hit, ${counted(activity.evictions, 'eviction')}`,
  ].filter(Boolean).join(' · ');
}

function tableEntry(world, table, isOpen) {
  const findings = findingsOn(world, table);
  const size = table.pool_period ? `pool of ${commas(table.size[0])}` : table.size ? shape(table.size) : 'size unknown';
  const summary = [
    el('span.table-name', el('b', table.name), findings.map(findingBadge)),
    el('span.table-type', table.type),
    el('span.table-shape', size),
    el('span.table-bytes', table.bytes !== undefined && bytes(table.bytes)),
    rankStrip(world, table),
  ];
  const body = () => (table.runs.length === 0 ? note('None of its shards is listed.') : el('div.table-body',
    tablePicture(world, table, findings),
    disclosure('details.exact', [`${counted(sum(table.runs.map(([count]) => count)), 'shard')} in figures`, el('span', tableFacts(table))],
      () => shardFigures(world, table))));
  return disclosure('details.table', summary, body, isOpen);
}

/** Tables from left to right and ranks downwards, darker where a rank holds more. */
function shardOverview(world, onChoose) {
  const holdings = world.tables.map((table) => holdingsOf(world, table));
  const valuesOf = (held) => [...held.values()].map(({ values }) => values);
  const most = greatest(holdings.map((held) => greatest([1, ...valuesOf(held)])));
  const levelOf = (values) => (values > 0 ? Math.min(SHARE_LEVELS - 1, Math.floor(Math.log10(most / values))) : undefined);
  const paths = Array(SHARE_LEVELS).fill('');
  holdings.forEach((held, x) => {
    for (const [first, end, level] of rankStretches(world.size, (rank) => levelOf(held.get(rank)?.values))) {
      paths[level] += `M${x} ${first}h1V${end}h-1z`;
    }
  });
  const columns = world.tables.map((table, x) => el('div.overview-column', {
    class: { marked: findingsOn(world, table).length > 0 },
    onclick: () => onChoose(table),
    tip: () => [table.name, `${table.type}${table.size ? `, ${shape(table.size)}` : ''}`, ranksNamed([...holdings[x].keys()])],
  }));
  const area = drawing('div.overview', 'Tables by rank',
    stretched(world.tables.length, world.size, paths.map((d, level) => svg(`path.level-${level}`, { d }))), columns);
  area.style.height = `${Math.min(Math.max(2 * world.size, Math.min(12 * world.size, 160)), 320)}px`;
  const bound = (level) => brief(Math.round(most / 10 ** level));
  return el('div.card',
    el('figure.picture',
      el('div.column-axis', { style: { height: area.style.height } }, el('span', 'rank 0'), el('span', `rank ${world.size - 1}`)),
      el('div', el('div.axis', el('span', { style: { left: 0 } }, 'first table'), el('span', { style: { left: '100%' } }, 'last table')), area)),
    legend(...paths.map((_, level) => [`level-${level}`, `up to ${bound(level)}${level === 0 ? ' values on the rank' : ''}`]),
      columns.some((column) => column.matches('.marked')) && ['flag', 'a table with a finding']));
}

function shardLegend(world) {
  const any = (has) => world.tables.some(has);
  return legend(
    ['held', any((table) => table.zch) ? 'a shard, or its ZCH slots; the hue follows the rank' : 'a shard; the hue follows the rank'],
    any((table) => table.zch) && ['held.fallback', 'fallback rows'],
    (world.groups || any((table) => table.type === 'data_parallel' || table.pool_period < world.size)) && ['replica', 'a replica'],
    any((table) => table.runs.some((run) => Number(run[5][0]) === 0)) && ['hollow', 'an empty shard'],
    any((table) => findingsOn(world, table).length > 0) && ['wrong', 'where a check failed']);
}

function shardList(world) {
  const isFailing = (table) => findingsOn(world, table).length > 0;
  const ordered = [...world.tables.filter(isFailing), ...world.tables.filter((table) => !isFailing(table))];
  const list = el('div.table-list');
  const footer = el('div');
  function show(tables) {
    const opens = (table) => tables.length <= MOST_TABLES_OPEN || (isFailing(table) && tables.indexOf(table) < 3);
    const more = paged(list, tables, TABLES_PER_PAGE, 'table', (table) => tableEntry(world, table, opens(table)));
    fill(footer, more, tables.length === 0 && note('No table has that in its name or its sharding type.'));
  }
  const filter = el('input', { type: 'search', placeholder: 'Filter by name or sharding type', 'aria-label': 'Filter the tables',
    oninput: () => show(ordered.filter(({ name, type }) => `${printable(name)} ${type}`.toLowerCase().includes(filter.value.toLowerCase()))) });
  function choose(table) {
    filter.value = printable(table.name);
    show([table]);
    list.querySelector('summary').focus();
  }
  show(ordered);
  const isLong = world.tables.length > MOST_TABLES_OPEN;
  const titles = el('div.table-titles', { 'aria-hidden': true }, el('span.table-name', 'table'), el('span.table-type', 'sharding'),
    el('span.table-shape', 'rows × columns'), el('span.table-bytes', world.loads && 'memory'), el('span', world.size > 1 ? `ranks 0–${world.size - 1}` : 'rank 0'));
  return [world.tables.length > TABLES_PER_PAGE && shardOverview(world, choose), el('div.card.tables', isLong && filter, titles, list, footer, shardLegend(world))];
}
