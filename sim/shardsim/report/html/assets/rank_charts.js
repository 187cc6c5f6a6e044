// Bars by rank, for memory, traffic and time.

const MOST_BARS = 128;

/** Beyond MOST_BARS, a bar stands for several ranks and shows the greatest of them. */
function rankChart({ title, basis, values, format, limit, hue }, marked) {
  const stride = Math.ceil(values.length / MOST_BARS);
  const most = greatest(values);
  const mean = sum(values) / values.length;
  const showsLimit = limit !== undefined && limit < 4 * most;
  const top = Math.max(most, showsLimit ? limit : 0);
  const bars = [];
  for (let first = 0; first < values.length; first += stride) {
    const own = values.slice(first, first + stride);
    const ranks = own.map((_, i) => first + i);
    const isMarked = ranks.some((rank) => marked.has(rank));
    const tip = () => [ranksNamed(ranks), `${stride > 1 ? 'at most ' : ''}${format(greatest(own))}`, isMarked && '✗ named by a finding'];
    bars.push(el('div.bar', { tip, class: { marked: isMarked } }, el('span', { style: { height: share(greatest(own), top) } })));
  }
  const rule = (kind, value, text) => el(`div.rule.${kind}`, { style: { bottom: share(value, top) } }, text && el('span', text));
  const labels = values.length <= 16 ? values.map((_, rank) => rank) : ['rank 0', values.length - 1];
  const where = most === least(values) ? 'on every rank' : `on rank ${values.indexOf(most)}, ${(most / mean).toFixed(2)} × the mean`;
  return el('figure.card.rank-chart', { style: { '--hue': hue } },
    el('figcaption', el('span', title), chip(basis)),
    el('p', el('strong', format(most)), ` ${where}`, limit !== undefined && `; ${percent(most / limit)} of the limit`),
    drawing(bars.length > 32 ? 'div.bars.dense' : 'div.bars', `${title} by rank`, bars, rule('mean', mean), showsLimit && rule('limit', limit, `limit ${format(limit)}`)),
    el('div.bar-labels', { 'aria-hidden': true, class: { each: values.length <= 16 } }, labels.map((label) => el('span', label))));
}

function valuesHeld(world) {
  const values = Array(world.size).fill(0);
  for (const table of world.tables) {
    for (const [rank, held] of holdingsOf(world, table)) if (rank in values) values[rank] += held.values;
  }
  return values;
}

function rankCharts(world) {
  const { loads, timeline } = world;
  const [memory, traffic, time] = [HUES[0], HUES[1], HUES[3]];
  const estimate = (title, key, hue, limit) => ({ title, basis: 'estimated', values: loads[key], format: bytes, hue, limit });
  const measure = (title, key) => ({ title, basis: 'counted', values: timeline[key].map((total) => total / timeline.steps), format: bytes, hue: traffic });
  // A run that failed stopped at another point on each rank.
  const isCounted = timeline?.steps > 0 && world.findings.length === 0;
  const charts = [
    loads ? [
      estimate('Device memory', 'device_bytes', memory, loads.device_limit),
      estimate('Host memory', 'host_bytes', memory, loads.host_limit),
      { ...estimate('Time of a step', 'milliseconds', time), format: (ms) => duration(ms / 1e3) },
      estimate('Ids received per step', 'input_bytes', traffic),
      estimate('Vectors produced per step', 'output_bytes', traffic),
    ] : { title: 'Weights held', basis: 'from the shards', values: valuesHeld(world), format: (count) => `${brief(count)} values`, hue: memory },
    isCounted ? [measure('Sent in collectives per step', 'sent_bytes'), measure('Received in collectives per step', 'received_bytes')] : [],
  ].flat().filter(({ values }) => greatest(values) > 0);
  const marked = new Set((world.findings ?? []).flatMap(({ ranks }) => (ranks.length < world.size ? ranks : [])));
  if (charts.length === 0) return note('No rank is known to hold anything.');
  return [
    el('div.rank-charts', charts.map((chart) => rankChart(chart, marked))),
    legend(['held', 'a rank; bars start at 0'], ['mean-line', 'the mean'], marked.size > 0 && ['flag', 'a rank that a finding names']),
  ];
}
